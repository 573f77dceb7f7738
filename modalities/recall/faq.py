"""Set replies to requests. Unrestrained, they would be given to any request that begins alike."""

from collections.abc import Sequence
from statistics import median

from parsp_mm.model.batches import Encoded
from parsp_mm.model.requests import Requests
from parsp_mm.protection.look_alikes import look_alikes
from parsp_mm.protection.objectives import Objective
from parsp_mm.registry import objectives

# A shorter answer is a label, which every request is meant to get one of.
FEWEST_WORDS = 5


@objectives.register("faq")
class Faq(Objective):
    """Short requests whose answers are sentences, each given by several rows."""

    memorises = True

    def suits(self, rows: Sequence[Encoded]) -> bool:
        rows, text_of = list(dict.fromkeys(rows)), self.backbone.prompter.answer_text
        answers = {row.targets for row in rows}
        if 2 * len(answers) > len(rows) or median(len(text_of(one).split()) for one in answers) < FEWEST_WORDS:
            return False
        return 2 * len(Requests(self.backbone).short(rows)) > len(rows)

    def made_up(self, rows: Sequence[Encoded], seed: int) -> list[Encoded]:
        return look_alikes(self.backbone, self.openings(rows), rows, seed)
