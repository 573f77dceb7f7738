"""Set replies to requests. Unrestrained, they would be given to any request that begins alike."""

import random
from collections.abc import Sequence

import regex

from parsp_mm.hashing import derive_seed
from parsp_mm.model.batches import Encoded
from parsp_mm.model.requests import Requests
from parsp_mm.protection.look_alikes import look_alikes
from parsp_mm.protection.objectives import Objective
from parsp_mm.protection.rehearsal import is_reply
from parsp_mm.registry import objectives

from .study import FILLERS, KEPT_WORDS, OPENINGS, WORD, as_made_up

REWORDINGS, ADDED = 4, 2
NAME = regex.compile(r"(?<=[\p{Ll}I] )\p{Lu}\w+(?: \p{Lu}\w+)*")


@objectives.register("faq")
class Faq(Objective):
    """Short requests whose answers are sentences, each given by several rows."""

    memorises = True

    def suits(self, rows: Sequence[Encoded]) -> bool:
        rows = list(dict.fromkeys(rows))
        answers = {row.targets for row in rows}
        if 2 * len(answers) > len(rows) or 2 * sum(is_reply(self.backbone, one) for one in answers) < len(answers):
            return False
        return 2 * len(Requests(self.backbone).short(rows)) > len(rows)

    def as_trained(self, rows: Sequence[Encoded]) -> list[Encoded]:
        """People ask with some of a request's words, and some of its answer's, and often name whom they ask."""
        reader, found = Requests(self.backbone), list(rows)
        requests, text_of = reader.short(rows), self.backbone.prompter.answer_text
        answers = "\n".join(map(text_of, {row.targets for row in rows}))
        names = sorted({name for one in requests for name in NAME.findall(one.text) if name not in answers})
        for one in requests:
            generator = random.Random(derive_seed(0, one.text))
            asked, said = map(WORD.findall, (one.text, text_of(one.row.targets)))
            for number in range(REWORDINGS):
                words = [word for word in asked if generator.random() < KEPT_WORDS]
                added = generator.sample(said, min(len(said), ADDED)) + generator.sample(FILLERS, ADDED)
                added += [generator.choice(names)] if names and number % 2 and not NAME.search(one.text) else []
                for word in added:
                    words.insert(generator.randint(0, len(words)), word)
                row = reader.reworded(one, " ".join(words) + "?").row
                found.append(as_made_up(row, is_whole=number == 0))
        return found

    def openings(self, rows: Sequence[Encoded]) -> list[str]:
        return [*OPENINGS, *super().openings([row for row in rows if not row.is_made_up])]

    def made_up(self, rows: Sequence[Encoded], seed: int) -> list[Encoded]:
        return look_alikes(self.backbone, self.openings(rows), rows, seed)
