"""From an example to tokens. Calibration, training and scoring all go through here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from typing import Any

from parsp_mm.data.conversations import Turn, heading
from parsp_mm.data.examples import Example
from parsp_mm.errors import require
from parsp_mm.model.batches import Encoded
from parsp_mm.model.control_tokens import BREAK, Shield
from parsp_mm.model.conversation_rows import CHARACTERS_PER_TOKEN, ConversationRows
from parsp_mm.model.cut_prompts import CutTemplate
from parsp_mm.model.exchanges import REMEDY, exchange
from parsp_mm.model.replies import Replies
from parsp_mm.model.served_template import for_plain_prompts
from parsp_mm.model.templates import ANSWERED, ChatTemplate, Tokens, Tools
from parsp_mm.model.text_tokens import TextTokens
from parsp_mm.model.thoughts import Thoughts

DEFAULT_MAX_TOKENS = 2048
NO_TEMPLATE = "this model has no chat template for a conversation; set chat_template"

Expand = Callable[[Example, Encoded], Encoded]
"""Makes room in a row for its example's media."""


@dataclass(frozen=True, kw_only=True)
class Prompting:
    system: str | None = None
    max_tokens: int | None = None
    chat_template: str | None = None
    """The text of one that replaces the model's."""
    template_options: Mapping[str, Any] = field(default_factory=dict)
    date: str = field(default_factory=lambda: date.today().isoformat())
    """What a template takes for today."""
    prompt_rule: int = 2
    """1: prompts are cut from the finished conversation, as the runs of formats 1 to 4 were taught and scored."""


def _as_it_is(_: Example, row: Encoded) -> Encoded:
    return row


class Prompter(TextTokens):
    takes_parts = False

    def __init__(self, processor: Any, stops: Any, settings: Prompting, context: int, opening: str = "") -> None:
        self.tokenizer = tokenizer = getattr(processor, "tokenizer", processor)
        self.settings, self.opening = settings, opening
        self.limit = min(settings.max_tokens or DEFAULT_MAX_TOKENS, context)
        """Tokens in a whole row."""
        holder = processor if self.takes_parts else tokenizer
        if settings.chat_template:
            # On the processor, so that an export has it too.
            holder.chat_template = settings.chat_template
        self.source = getattr(holder, "chat_template", None)
        shipped = [tokenizer.eos_token_id, *([stops] if isinstance(stops, int) else stops or [])]
        self.template = None
        self._is_cut = settings.prompt_rule == 1
        if self.source:
            source: Any = self.source.get("default") if isinstance(self.source, dict) else self.source
            kind = CutTemplate if self._is_cut else ChatTemplate
            self.template = kind(tokenizer, source, settings, opening, in_parts=self.takes_parts)
        self.end_token: int = self.template.end_token if self.template else tokenizer.eos_token_id
        require(self.end_token is not None, "the tokenizer has no end token, so no answer could stop")
        self._shipped = shipped
        stops = [self.end_token, *shipped, *(self.template.closers if self.template else ())]
        self.stop_tokens: list[int] = [token for token in dict.fromkeys(stops) if token is not None]
        self.filler: int = self.end_token if tokenizer.pad_token_id is None else tokenizer.pad_token_id

    @property
    def served_template(self) -> str:
        """Builds our prompts with no setting passed."""
        if self.template:
            return self.template.source
        return for_plain_prompts(self.decode(list(self.start_tokens)), self.settings.system, self.opening)

    @property
    def thoughts(self) -> Thoughts | None:
        """None where reasoning gets no special treatment."""
        return self.template.thoughts if self.template and not self._is_cut else None

    def render(self, example: Example) -> str:
        """Everything that the model reads before it answers."""
        return example.text or self._asking(example).replace(BREAK, "")

    def request(self, example: Example) -> list[Turn]:
        """The turns that a server is sent for it, without their files."""
        return self.template.as_sent(self._asked(example)) if self.template else self._asked(example)

    def spells_control_tokens(self, example: Example) -> bool:
        """A server would take them for the tokens."""
        return BREAK in self._asking(example)

    def encode(
        self, example: Example, max_text_tokens: int | None, cut: str, expand: Expand = _as_it_is, thinks: bool = False
    ) -> Encoded:
        """One row, for the last turn. Over the limit, a prompt is shortened, or the earliest turns go.

        For a model that `thinks`, an answer without reasoning follows an empty thought that is not trained.
        """
        if example.messages:
            return self._conversation(example, expand, thinks).ending_at(len(example.messages) - 1)
        if example.text:
            return self._cloze(example)
        reach, prompt = CHARACTERS_PER_TOKEN * self.limit, example.prompt
        text = self._pieces(prompt if len(prompt) <= 2 * reach else prompt[:reach] + prompt[-reach:])
        keep = min(len(text), max_text_tokens or len(text), self.limit)
        require(len(example.answer + example.instruction) <= reach, self._no_room)
        while True:
            shown = replace(example, prompt=self._shorten(text, keep, cut)) if keep < len(text) else example
            row = expand(example, self._plain(shown, thinks))
            if row.length <= self.limit:
                return replace(row, was_cut=keep < len(text))
            keep -= row.length - self.limit
            require(keep > 0, self._no_room)

    def windows(self, example: Example, expand: Expand = _as_it_is, thinks: bool = False) -> list[Encoded]:
        """A document or a conversation of any length, as rows in which each of its targets is trained once."""
        if example.text:
            tokens = self._ended(example.text)
            starts = range(0, len(tokens) - 1, self.limit)
            rows = [Encoded.of(tokens[at : at + 1], tokens[at + 1 : at + 1 + self.limit]) for at in starts]
        else:
            rows = self._conversation(example, expand, thinks).all(self.stop_tokens)
        return [replace(row, window=number) for number, row in enumerate(rows)]

    def read(self, example: Example, written: str) -> str:
        """The answer in what the model wrote."""
        if not self.template or example.text:
            return written
        if isinstance(self.template, CutTemplate):
            return written if "</think>" in example.answer else self.template.reply_in(written)
        return self.replies.read(example, written)

    def answer_text(self, targets: Sequence[int]) -> str:
        return self.decode([token for token in targets if token not in self.stop_tokens])

    @cached_property
    def replies(self) -> Replies:
        assert self.template
        return Replies(self.template)

    def _asked(self, example: Example) -> list[Turn]:
        turns = self._turns(example)
        return turns[:-1] if turns[-1]["role"] == "assistant" else turns

    def _asking(self, example: Example) -> str:
        turns, tools = self._shielded(self._asked(example), example.tools)
        if self.template:
            return self.template.render(turns, tools, asking=True)
        require(not example.messages, NO_TEMPLATE)
        texts = [self.settings.system, turns[0]["content"]]
        return "\n\n".join(text for text in texts if text is not None) + "\nAnswer:" + self.opening

    def _plain(self, example: Example, thinks: bool) -> Encoded:
        if self.template and not self.opening:
            return replace(self._last_turn(example, thinks), closing=())
        gap = " " if example.answer and not self.template else ""
        prompt, answer = self._following(self.tokens, self._asking(example), gap + self._shields[1](example.answer))
        return Encoded.of(prompt, (*answer, self.end_token))

    def _cloze(self, example: Example) -> Encoded:
        answer = " " + example.answer.lstrip() if example.answer else ""
        prompt, targets = self._following(self._raw, example.text.rstrip(), answer)
        surplus = max(0, len(prompt) + len(targets := targets or (self._end_of_text,)) - 1 - self.limit)
        require(surplus < len(prompt), self._no_room)
        return Encoded.of(prompt[surplus:], targets, was_cut=surplus > 0)

    def _conversation(self, example: Example, expand: Expand, thinks: bool) -> ConversationRows:
        require(bool(self.template), NO_TEMPLATE)
        return ConversationRows(example, lambda part: expand(part, self._last_turn(part, thinks)), self.limit)

    def _last_turn(self, example: Example, thinks: bool) -> Encoded:
        template, (turns, tools) = self.template, self._shielded(self._turns(example), example.tools)
        assert template
        is_answered = turns[-1]["role"] == "assistant"
        turns += [] if is_answered else [ANSWERED]
        given: Tokens = ()
        if isinstance(template, CutTemplate):
            tokens, start, body = template.cut(turns, tools, self.tokens)
        else:
            found = exchange(template, turns, tools, keep_thinking=thinks and is_answered)
            require(
                not any(stop in found.said for stop in self._spelled_stops),
                f"the chat template ends the assistant's turn before all of it is written. {REMEDY}",
            )
            prompt, given, written = self._following(self.tokens, found.prompt, found.given, found.said + found.ending)
            tokens = (*prompt, *given, *written)
            start = body = len(prompt) + len(given)
        if not is_answered:
            return Encoded.of(tokens[:start], (self.end_token,))
        end = next((at for at in range(body, len(tokens)) if tokens[at] in template.closers), len(tokens))
        if end == len(tokens):
            # Some templates end a turn only by beginning the next.
            is_call = turns[-1].get("tool_calls") and not self._is_cut
            tokens = (*tokens, template.end_of_call if is_call else self.end_token)
        # A tag may close the answer, and the end of the turn follow it.
        end += 1 + (tokens[end] not in self._shipped and bool(set(tokens[end + 1 : end + 2]) & set(self._shipped)))
        weight = float(turns[-1].get("weight") or 1)
        return Encoded(
            tokens[:end], (0.0,) * start + (weight,) * (end - start), closing=tokens[end:], answered=len(given)
        )

    def _turns(self, example: Example) -> list[Turn]:
        if example.messages:
            return list(example.messages)
        text = "\n".join(filter(None, (heading(example.instruction, example.choices), example.prompt)))
        parts = [*({"type": kind} for kind, _ in example.files), {"type": "text", "text": text}]
        answer = [{"role": "assistant", "content": example.answer}] if example.answer else []
        return [{"role": "user", "content": parts if example.files else text}, *answer]

    def _shielded(self, turns: list[Turn], tools: Tools) -> tuple[list[Turn], Tools]:
        in_general, of_assistant = self._shields
        return [(of_assistant if turn["role"] == "assistant" else in_general)(turn) for turn in turns], in_general(
            tools
        )

    @cached_property
    def _shields(self) -> tuple[Shield, Shield]:
        """The assistant's text may hold more, such as a call that is written out."""
        if self._is_cut:
            return Shield(()), Shield(())
        frame = [*self._spelled_stops, *self.spellings, self.tokenizer.bos_token or ""]
        frame += self.template.frame if self.template else []
        special = [str(one) for one in self.tokenizer.added_tokens_decoder.values() if one.special]
        named = [one for one in special if self.template and one in self.template.source]
        return Shield(frame + named), Shield(frame)

    @cached_property
    def _spelled_stops(self) -> list[str]:
        added = self.tokenizer.added_tokens_decoder
        return [str(added[token]) for token in self.stop_tokens if token in added]

    def _ended(self, document: str) -> Tokens:
        tokens = self._raw(document)
        if self._is_cut or not document.rstrip().endswith(tuple(self._spelled_stops)):
            return *tokens, self._end_of_text
        # It brings its own end.
        tokens = self._raw(document.rstrip())
        return tokens if tokens[-1] in self.stop_tokens else (*tokens, self._end_of_text)

    @property
    def _end_of_text(self) -> int:
        return int(self.end_token if self.tokenizer.eos_token_id is None else self.tokenizer.eos_token_id)

    @property
    def _no_room(self) -> str:
        return (
            f"its instruction and answer leave no room for the prompt in {self.limit} tokens. "
            "Raise max_tokens if the model allows it, or shorten the row."
        )


class MediaPrompter(Prompter):
    """Through a processor's chat template, whose turns are lists of parts."""

    takes_parts = True

    def adds_special_tokens(self, rendered: str) -> bool:
        # As processors do.
        return not (self.tokenizer.bos_token and rendered.startswith(self.tokenizer.bos_token))
