"""Load an export as its card says to, and hold it to what the run answers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor

from parsp_mm.console import notice, without_library_bars
from parsp_mm.data.examples import Example
from parsp_mm.errors import ParspError, first_line, naming, require
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.own_text import packaged_prompts
from parsp_mm.model.quantised import keep_trainable
from parsp_mm.model.recipe import Recipe
from parsp_mm.model.sharded import unaided

ROWS, TOKENS = 3, 8
# Of the logits' norm. Rounding alone stays several times below.
TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 0.15}
FAILED = "the export does not answer as the run does, so nothing was written"


def verify(recipe: Recipe, examples: Sequence[Example], dtype: torch.dtype, **places: str | None) -> None:
    """`dtype` is the one that the run's model now computes in."""
    backbone = recipe.backbone
    with naming(FAILED), _as_reason("it does not load"):
        device = str(backbone.device) if recipe.base is not None and backbone.is_quantised else "cpu"
        served = recipe.run(**places, device=device, dtype=str(dtype).removeprefix("torch."))
        keep_trainable(served["model"])
    with naming(FAILED):
        stops = served["model"].generation_config.eos_token_id
        require(stops == backbone.prompter.stop_tokens, f"it stops at {stops}, not {backbone.prompter.stop_tokens}")
        for example, row in _samples(backbone, examples):
            with naming(example.origin or "on a trial request"):
                _compare(backbone, served["generate"], example, row, TOLERANCE[dtype])


@torch.no_grad()
def verify_classifier(backbone: Backbone, folder: str, dtype: torch.dtype) -> None:
    rows = backbone.probe_rows()
    with naming(FAILED), _as_reason("it does not load"):
        model = getattr(transformers, backbone.auto_class).from_pretrained(folder, dtype=dtype)
    with naming(FAILED), backbone.evaluating(), backbone.exactly(), backbone.batch(rows) as batch:
        pixels = batch.inputs["pixel_values"].to(dtype)
        _require_close(
            model(pixel_values=pixels.cpu()).logits, backbone.model(pixel_values=pixels).logits, TOLERANCE[dtype]
        )


def _samples(backbone: Backbone, examples: Sequence[Example]) -> Iterator[tuple[Example, Encoded]]:
    """Some that a client can send as they are, with a medium of each kind among them."""
    probes = (
        {one.files[0][0]: one for one in backbone.media_probes()} if backbone.media and backbone.serves_media else {}
    )
    count = 0
    for example in (*probes.values(), *examples, *packaged_prompts("general")[:1]):
        kinds = {kind for kind, _ in example.files}
        # A server picks a video's frames in its own way.
        if example.text or not kinds <= probes.keys() or not (kinds or backbone.prompts_are_causal):
            continue
        try:
            row = backbone.encode(example := example.questions()[0])
        except ParspError:
            continue
        if (
            not (row.was_cut or backbone.prompter.spells_control_tokens(example))
            and len(row.prompt) + TOKENS <= backbone.context
        ):
            yield example, row
            if (count := count + 1) == ROWS + len(probes):
                return


@torch.no_grad()
def _compare(backbone: Backbone, generate: Any, example: Example, row: Encoded, tolerance: float) -> None:
    with _as_reason("it cannot be asked"):
        turns, options = _request(backbone, example), {"output_logits": True, "return_dict_in_generate": True}
        start, output = generate(turns, list(example.tools) or None, max_new_tokens=TOKENS, **options)
    prompt, written = (part.tolist() for part in output.sequences[0].split([start, len(output.logits)]))
    if len(prompt) != len(row.prompt) or any(0 <= own != its for own, its in zip(row.prompt, prompt, strict=True)):
        require(backbone.prompting.prompt_rule == 1, "its template and tokenizer build another prompt")
        notice(
            "Warning: this run began under an earlier release, with prompts that no server builds. "
            "`parsp run DIR --out NEW` teaches it anew."
        )
        return
    served = torch.cat(output.logits)
    require(served.argmax(dim=1).tolist() == written, "it does not decode greedily")
    followed = Encoded.of(row.prompt, written, media=row.media)
    with backbone.evaluating(), backbone.batch([followed], plain=True) as batch:
        _require_close(served, backbone.logits(batch.inputs, batch.answer_positions), tolerance)


def _request(backbone: Backbone, example: Example) -> list[dict[str, Any]]:
    worded = backbone.worded(example)
    turns, files = backbone.prompter.request(worded), iter(worded.files)
    for part in (part for turn in turns if isinstance(turn["content"], list) for part in turn["content"]):
        if part["type"] != "text":
            kind, path = next(files)
            part[kind] = next(iter(backbone.media[kind].arguments(path).values()))[0]
    return turns


def _require_close(served: Tensor, own: Tensor, tolerance: float) -> None:
    # Adding to all of a position's logits changes nothing, and most of bf16's noise does just that.
    served, own = (one.float().cpu() - one.float().mean(dim=1, keepdim=True).cpu() for one in (served, own))
    error = float(torch.dist(served, own) / own.norm().clamp(min=1e-6))
    require(error <= tolerance, f"its logits are {error:.1%} off")


@contextmanager
def _as_reason(what: str) -> Iterator[None]:
    try:
        with without_library_bars(), unaided():
            yield
    except (ParspError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # transformers and peft share no kind of error.
        raise ParspError(f"{what} ({type(error).__name__}: {first_line(error)})") from error
