"""What stands for a model's general ability. It is computed once for a base model, and cached."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor

from parsp_mm import ranks
from parsp_mm.console import notice
from parsp_mm.data.examples import Example
from parsp_mm.data.media.cache import cached_features, stored_features
from parsp_mm.data.task import Task
from parsp_mm.hashing import digest
from parsp_mm.methods.method import Method
from parsp_mm.model.backbone import BOOKKEEPING, Backbone
from parsp_mm.model.own_media import MEASURED, PROTECTED, media_requests, with_own_answers
from parsp_mm.model.own_text import fitting, own_conversations, packaged_prompts, thinks_in_general
from parsp_mm.protection.drift import base_answers, base_answers_about
from parsp_mm.protection.memory import Memory
from parsp_mm.protection.objectives import matrices_of_objectives

PACKAGED_ANCHOR = "built-in general prompts"
OWN_ANCHOR = "the model's own conversations"
GENERAL_ANCHORS = (PACKAGED_ANCHOR, OWN_ANCHOR)
# Raise it when what is cached would come out differently.
VERSION = 5


@dataclass(frozen=True)
class General:
    backbone: Backbone
    fingerprint: str

    def anchor(self, method: Method) -> Task:
        if method.writes_own_anchor or thinks_in_general(self.backbone):
            stored = self._cached("conversations", self._write)["json"].numpy().tobytes()
            return Task(OWN_ANCHOR, [Example(*pair) for pair in json.loads(stored)])
        rows = [row for row, _ in fitting(self.backbone, packaged_prompts("general"))]
        notice(f"No anchor has rows to protect, so {len(rows)} {PACKAGED_ANCHOR} are protected instead.")
        return Task(PACKAGED_ANCHOR, rows)

    def memory(self, empty: Memory, anchor: Task) -> Memory:
        rows, general = list(map(self.backbone.encode, anchor.rows("train"))), empty.as_general()
        media = list(chain(*media_requests(self.backbone, PROTECTED).values()))

        def remembered() -> dict[str, Tensor]:
            return general.remember(self.backbone, rows + with_own_answers(self.backbone, media), 0).tensors

        what = [general.settings, rows, media, [matrix.key for matrix in matrices_of_objectives(self.backbone)]]
        return replace(empty, tensors=self._cached(what, remembered))

    def answers(self) -> dict[str, Tensor]:
        requests = packaged_prompts("drift")
        found = self._cached(requests, lambda: base_answers(self.backbone, requests))
        if found and (media := media_requests(self.backbone, MEASURED)):
            return found | self._cached(media, lambda: base_answers_about(self.backbone, media))
        return found

    def _write(self) -> dict[str, Tensor]:
        notice("The model writes its own anchor. This is done once for a base model.")
        pairs = [(row.prompt, row.answer) for row in own_conversations(self.backbone)]
        return {"json": torch.tensor(list(json.dumps(pairs).encode()), dtype=torch.uint8)}

    def _cached(self, what: object, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        # One encoded row stands for the tokenizer, the template and the system prompt.
        asked = [row for _, row in fitting(self.backbone, packaged_prompts("general")[:1])]
        # The same weights answer otherwise under other multipliers or another scaling of positions.
        config = {name: value for name, value in self.backbone.config.to_dict().items() if name not in BOOKKEEPING}
        prompter = self.backbone.prompter
        reading = asked, prompter.limit, prompter.settings.prompt_rule, self.backbone.processor_fingerprint()
        key = digest(VERSION, what, self.fingerprint, config, reading)
        if not ranks.is_sharded():
            return ranks.on_first(lambda: cached_features(key, compute))
        if found := ranks.on_first(lambda: stored_features(key)):
            return found
        computed = compute()
        return ranks.on_first(lambda: cached_features(key, lambda: computed))
