"""Two editors of facts, written from their rules: MEMIT with its history (Meng et al. 2023), and AlphaEdit (Fang et
al. 2025). Both are told each fact's subject, which the default method must find.
"""

import json
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from parsp_mm import Example, Learner, Task
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.losses import target_losses
from parsp_mm.model.requests import Requests
from parsp_mm.protection.drift import TEXT, divergence
from parsp_mm.protection.objectives import objective_for
from parsp_mm.protection.observing import answer_inputs

from ..harness import Figures, data
from .streams import COUNTERFACT, Stream, still_right

LEAD_INS = ("", "The answer is clear. ", "Therefore, we went on. ", "Because of this, I asked. ", "You may know it. ")
ESSENCE_WEIGHT, DECAY, LONGEST_SHIFT, LIKELIEST = 0.0625, 0.5, 0.75, 128
GENERAL_PASSAGES = 200


@dataclass(frozen=True)
class Settings:
    """The best of a few on the first validation task."""

    steps: int = 20
    rate: float = 0.15
    """Of Adam, as a share of the size of a state's entries."""
    weight: float = 300.0
    """MEMIT's: how many edits general text counts for."""
    free_share: float = 0.5
    """AlphaEdit's: the share of the directions, from the weakest in general text, that count as its null space."""
    ridge: float = 10.0
    """AlphaEdit's, in mean energies of a direction in general text."""


Rule = Callable[[Tensor, Tensor, Tensor, Settings], Tensor]
"""From the new keys, the moment of general text and that of all edits' keys, to what multiplies the residuals."""


def memit(keys: Tensor, general: Tensor, history: Tensor, settings: Settings) -> Tensor:
    solved: Tensor = torch.linalg.solve(settings.weight * general + history, keys.T)
    return solved.T


def alpha_edit(keys: Tensor, general: Tensor, history: Tensor, settings: Settings) -> Tensor:
    free: Tensor = torch.linalg.eigh(general).eigenvectors[:, : int(settings.free_share * len(general))]
    ridge = settings.ridge * general.diagonal().mean() * torch.eye(free.shape[1])
    solved: Tensor = free @ torch.linalg.solve(free.T @ history @ free + ridge, free.T @ keys.T)
    return solved.T


class Editor:
    def __init__(self, backbone: Backbone, general: Sequence[Encoded], rule: Rule, settings: Settings) -> None:
        self._backbone, self._rule, self._settings = backbone, rule, settings
        blocks = objective_for(backbone, (), "facts").blocks()
        self._matrices, self._top = [block.output for block in blocks], backbone.layouts[blocks[-1].layer].layer
        # The first position holds activations far beyond all others.
        inputs = answer_inputs(backbone, self._matrices, [_after_first(row) for row in general], None, 0)
        self._general = {matrix: (one.T @ one).double() / len(one) for matrix, one in inputs.items()}
        self._history = {matrix: torch.zeros_like(one) for matrix, one in self._general.items()}

    def edit(self, facts: Sequence[Sequence[Encoded]], essences: Sequence[Encoded]) -> None:
        """Each fact comes after every lead-in, with its subject's last token marked."""
        plain = [own[0] for own in facts]
        wanted = self._states(plain) + self._shifts(facts, essences)
        for at, matrix in enumerate(self._matrices):
            residuals = (wanted - self._states(plain)).double() / (len(self._matrices) - at)
            keys = torch.stack([self._at_subjects(rows, matrix.module, True) for rows in zip(*facts, strict=True)])
            keys = keys.mean(dim=0).double()
            self._history[matrix] += keys.T @ keys
            change = residuals.T @ self._rule(keys, self._general[matrix], self._history[matrix], self._settings)
            matrix.weight.values.add_(change.float())

    def _states(self, rows: Sequence[Encoded]) -> Tensor:
        return self._at_subjects(rows, self._top, False)

    @torch.no_grad()
    def _at_subjects(self, rows: Sequence[Encoded], module: torch.nn.Module, of_input: bool) -> Tensor:
        seen: list[Tensor] = []
        with (
            module.register_forward_hook(lambda _, args, output: seen.append(args[0] if of_input else output)),
            self._backbone.batch(rows) as batch,
        ):
            self._backbone.logits(batch.inputs, batch.answer_positions[:1])
        return seen[0].flatten(0, -2)[batch.locate([row.subject for row in rows])]

    def _shifts(self, facts: Sequence[Sequence[Encoded]], essences: Sequence[Encoded]) -> Tensor:
        """What each subject's state needs for the new answer. Each step sees one of a fact's lead-ins."""
        backbone, generator, states = self._backbone, random.Random(0), self._states([own[0] for own in facts])
        sizes, shifts = states.norm(dim=1, keepdim=True), torch.zeros_like(states, requires_grad=True)
        optimiser = torch.optim.Adam([shifts], self._settings.rate * float(sizes.median()) / states.shape[1] ** 0.5)
        with torch.no_grad(), backbone.batch(essences) as batch:
            before = backbone.logits(batch.inputs, batch.answer_positions).log_softmax(dim=1).topk(LIKELIEST)

        def loss_of(rows: Sequence[Encoded], are_essences: bool) -> Tensor:
            with backbone.batch(rows) as batch:
                places = batch.locate([row.subject for row in rows])
                with self._top.register_forward_hook(lambda _, __, output: output.index_add(1, places, shifts[None])):
                    if not are_essences:
                        losses = target_losses(backbone, batch).split([len(row.targets) for row in rows])
                        return torch.stack([own.mean() for own in losses]).sum()
                    now = backbone.logits(batch.inputs, batch.answer_positions).log_softmax(dim=1)
            return ESSENCE_WEIGHT * divergence(before.values, now.gather(1, before.indices)).sum()

        for _ in range(self._settings.steps):
            loss = loss_of([generator.choice(own) for own in facts], False) + loss_of(essences, True)
            (loss + DECAY * (shifts.norm(dim=1, keepdim=True) / sizes.square()).sum()).backward()
            optimiser.step()
            optimiser.zero_grad()
            with torch.no_grad():
                shifts *= (LONGEST_SHIFT * sizes / shifts.norm(dim=1, keepdim=True)).clamp(max=1)
        return shifts.detach()


def _after_first(row: Encoded) -> Encoded:
    return replace(row, trained=(0, 0, *row.trained[2:]))


def _marked(backbone: Backbone, rows: Sequence[Example], subjects: Sequence[str]) -> list[Encoded]:
    found = []
    for request, subject in zip(Requests(backbone).all(list(map(backbone.encode, rows))), subjects, strict=True):
        end = request.text.rfind(subject) + len(subject)
        places = request.places([(end - 1, end)]) or [len(request.row.prompt) - 1]
        found.append(replace(request.row, subject=(max(1, places[-1]),)))
    return found


def edited(rule: Rule, stream: Stream, seed: int, settings: Mapping[str, Mapping[str, Any]]) -> Figures:
    learner = Learner.from_pretrained(stream.model, seed=seed)
    course, edits = learner._course, json.loads(data(COUNTERFACT).read_text("utf-8"))
    backbone = course.backbone
    backbone.model.requires_grad_(False)
    course.note_base_answers()
    passages = Task("general", f"{data('text/squadshifts/new_wiki.json')}#passages", format="squad")
    general = [backbone.windows(row)[0] for row in passages.rows("train")[:GENERAL_PASSAGES]]
    editor = Editor(backbone, general, rule, Settings(**settings["method"]))
    before = [course.score_aside(anchor) for anchor in stream.anchors]
    for task in stream.tasks:
        rows = task.rows("train")
        subjects = [edits[int(row.group) - 1]["subject"] for row in rows]
        ways = [_marked(backbone, [replace(row, text=lead + row.text) for row in rows], subjects) for lead in LEAD_INS]
        essences = _marked(backbone, [Example(text=f"{one} is a", answer="a") for one in subjects], subjects)
        editor.edit(list(zip(*ways, strict=True)), essences)
    kept, after = list(map(learner.evaluate, stream.tasks)), map(course.score_aside, stream.anchors)
    names = [anchor.name for anchor in stream.anchors]
    anchors = {name: still_right(*rows) for name, *rows in zip(names, before, after, strict=True)}
    return {"fp": fmean(kept), "kept": kept, "drift": course.drift()[TEXT], "anchors": anchors}
