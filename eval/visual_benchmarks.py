"""The rules by which CoIN and MLLM-CL score, where no general metric has them. Their oddities are kept."""

import re
from pathlib import Path

from parsp_mm import Example, Metric, Prediction, register_metric
from parsp_mm.data.media.boxes import Box, iou
from parsp_mm.errors import require

from .vqa import BenchmarkVqa

LETTERED_PICTURES = ("AI2D_", "TQA_", "VQA_", "SciVerse_")


@register_metric("coin-textvqa")
class CoinTextVqa(BenchmarkVqa):
    """The prompts ask for a short answer themselves."""

    request = ""


@register_metric("coin-imagenet")
class CoinImagenet(Metric):
    """Either text contains the other, so an empty answer is right."""

    def score(self, example: Example, prediction: Prediction) -> float:
        given = prediction.text.strip()
        return 100.0 * (given in example.answer or example.answer in given)


@register_metric("coin-grounding")
class CoinGrounding(Metric):
    """Both texts are four corners from 0 to 1."""

    def check(self, example: Example) -> None:
        require(_box_in(example.answer) is not None, f"the answer {example.answer[:40]!r} is not four numbers")

    def score(self, example: Example, prediction: Prediction) -> float:
        true, given = _box_in(example.answer), _box_in(prediction.text)
        return 100.0 * bool(true and given and iou(true, given) > 0.5)


def _box_in(text: str) -> Box | None:
    if len(numbers := re.findall(r"[0-9]*\.?[0-9]+", text)) != 4:
        return None
    x1, y1, x2, y2 = map(float, numbers)
    return x1, y1, x2, y2


def _bare(text: str) -> str:
    return text.replace(" ", "").replace(".", "")


@register_metric("mllm-cl-medical")
class Domain(Metric):
    """The truth occurs in the prediction. In all the domains, a refusal is wrong."""

    def score(self, example: Example, prediction: Prediction) -> float:
        given, true = prediction.text.strip().lower(), example.answer.lower()
        return 0.0 if "Unanswerable" in prediction.text else 100.0 * self.found(example, true, given)

    def found(self, example: Example, true: str, given: str) -> float:
        return true in given


@register_metric("mllm-cl-scene")
class Scene(Domain):
    """Remote sensing and driving: a one-word truth must touch a space, or come before a stop or a comma."""

    def found(self, example: Example, true: str, given: str) -> float:
        if " " in true:
            return true in given
        word = true.replace(".", "")
        if " " not in given:
            return word in given
        return any(form in given for form in (f" {word}", f"{word} ", f"{word}.", f"{word},"))


@register_metric("mllm-cl-science")
class Science(Domain):
    """Equal for lettered questions, and otherwise contained. A list of states is scored item by item."""

    def found(self, example: Example, true: str, given: str) -> float:
        if Path(example.image or "").name.startswith(LETTERED_PICTURES):
            return true == given
        items = true.split(",") if "Which states" in example.prompt else [true]
        return sum(item.strip() in given for item in items) / len(items)


@register_metric("mllm-cl-finance")
class Finance(Domain):
    """Equal, once the prediction has lost its spaces and stops."""

    def found(self, example: Example, true: str, given: str) -> float:
        return true == _bare(given)


@register_metric("mllm-cl-ability")
class Ability(Metric):
    """Visual perception and apps: the truth occurs in the prediction, spaces and stops aside."""

    def score(self, example: Example, prediction: Prediction) -> float:
        return 100.0 * (_bare(example.answer.lower()) in _bare(prediction.text.lower()))


@register_metric("mllm-cl-ocr")
class Ocr(Metric):
    """Any accepted answer occurs in the prediction. A formula keeps its letter case and loses its spaces."""

    def score(self, example: Example, prediction: Prediction) -> float:
        def plain(text: str) -> str:
            return "".join(text.split()) if example.answer_type == "formula" else " ".join(text.lower().split())

        return 100.0 * any(plain(true) in plain(prediction.text) for true in example.answers or [example.answer])
