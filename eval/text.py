import string

from parsp_mm import Example, Metric, Prediction, register_metric


@register_metric("accuracy")
class Accuracy(Metric):
    """The greedy answer equals the true one, after stripping and lower-casing."""

    def score(self, example: Example, prediction: Prediction) -> float:
        return 100.0 * (prediction.text.strip().lower() == example.answer.strip().lower())


@register_metric("exact-match")
class ExactMatch(Metric):
    """The text benchmarks' own: lower-cased, without ASCII punctuation, and with white space collapsed."""

    def score(self, example: Example, prediction: Prediction) -> float:
        texts = (prediction.text, example.answer, *example.answers)
        given, *accepted = (text.lower().translate(str.maketrans("", "", string.punctuation)).split() for text in texts)
        return 100.0 * (given in accepted)


@register_metric("nll")
class AnswerLoss(Metric):
    """The loss per token of the answer and its end token. It shows damage where accuracy is at chance anyway."""

    is_loss = True

    def score(self, example: Example, prediction: Prediction) -> float:
        return prediction.loss

    def weight(self, example: Example, prediction: Prediction) -> float:
        return prediction.targets


@register_metric("cloze")
class Cloze(Metric):
    """The greedy continuation begins with the answer, up to the end of a word."""

    def score(self, example: Example, prediction: Prediction) -> float:
        answer, given = example.answer.strip().lower(), prediction.text.strip().lower()
        return 100.0 * (given.startswith(answer) and not given[len(answer) :][:1].isalnum())
