"""From an example to tokens. Calibration, training and scoring all go through here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any

from parsp_mm.data.conversations import Turn, heading, is_trained
from parsp_mm.data.examples import Example
from parsp_mm.errors import ParspError, require
from parsp_mm.model.batches import Encoded
from parsp_mm.model.templates import ANSWERED, ChatTemplate, Tokens

GAP = " ... "
DEFAULT_MAX_TOKENS = 2048
# No token is this long, so what lies beyond is cut anyway, and tokenising it could take gigabytes.
CHARACTERS_PER_TOKEN = 100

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


class Prompter:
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
        if self.source:
            source = self.source.get("default") if isinstance(self.source, dict) else self.source
            options = settings.template_options
            self.template = ChatTemplate(tokenizer, source, options, settings.date, shipped, in_parts=self.takes_parts)
        self.end_token: int = self.template.end_token if self.template else tokenizer.eos_token_id
        require(self.end_token is not None, "the tokenizer has no end token, so no answer could stop")
        stops = [self.end_token, *shipped, *(self.template.closers if self.template else ())]
        self.stop_tokens: list[int] = [token for token in dict.fromkeys(stops) if token is not None]
        self.filler: int = self.end_token if tokenizer.pad_token_id is None else tokenizer.pad_token_id

    def render(self, example: Example) -> str:
        """Everything that the model reads before it answers."""
        if example.text:
            return example.text
        turns = self._turns(example)
        turns = turns[:-1] if turns[-1]["role"] == "assistant" else turns
        if self.template:
            return self.template.render(turns, example.tools, asking=True) + self.opening
        require(not example.messages, "this model has no chat template for a conversation; set chat_template")
        return "\n\n".join(turn["content"] for turn in turns) + "\nAnswer:" + self.opening

    def encode(self, example: Example, max_text_tokens: int | None, cut: str, expand: Expand = _as_it_is) -> Encoded:
        """One row. Over the limit, a prompt is shortened, and a conversation loses its earliest turns."""
        if example.messages:
            return self._fitting(example, len(example.messages), 0, expand)
        if example.text:
            return self._cloze(example)
        reach, prompt = CHARACTERS_PER_TOKEN * self.limit, example.prompt
        text = self._pieces(prompt if len(prompt) <= 2 * reach else prompt[:reach] + prompt[-reach:])
        keep = min(len(text), max_text_tokens or len(text), self.limit)
        require(len(example.answer + example.instruction) <= reach, self._no_room)
        while True:
            shown = replace(example, prompt=self._shorten(text, keep, cut)) if keep < len(text) else example
            row = expand(example, self._plain(shown))
            if row.length <= self.limit:
                return replace(row, was_cut=keep < len(text))
            keep -= row.length - self.limit
            require(keep > 0, self._no_room)

    def windows(self, example: Example, expand: Expand = _as_it_is) -> list[Encoded]:
        """A document or a conversation of any length, as rows in which each of its targets is trained once."""
        if example.text:
            tokens = (*self._raw(example.text), self._end_of_text)
            starts = range(0, len(tokens) - 1, self.limit)
            rows = [Encoded.of(tokens[at : at + 1], tokens[at + 1 : at + 1 + self.limit]) for at in starts]
        elif (whole := expand(example, self._conversation(example))).length <= self.limit:
            rows = [whole]
        else:
            rows, first, latest = [], 0, None
            for at in (at for at, turn in enumerate(example.messages) if is_trained(turn)):
                try:
                    latest = self._fitting(example, at + 1, first, expand)
                except ParspError:
                    if latest is None:
                        raise
                    rows.append(latest)
                    latest = self._fitting(example, at + 1, first := at, expand)
            rows += [latest] if latest else []
        return [replace(row, window=number) for number, row in enumerate(rows)]

    def tokens(self, rendered: str) -> Tokens:
        return self._raw(rendered) if self.adds_special_tokens(rendered) else tuple(self._pieces(rendered))

    def adds_special_tokens(self, rendered: str) -> bool:
        # A chat template writes its own start token.
        return not self.template

    def decode(self, tokens: list[int]) -> str:
        """With the special tokens, since an answer may be one."""
        return str(self.tokenizer.decode(tokens))

    def _plain(self, example: Example) -> Encoded:
        if self.template and not self.opening:
            asked = self._located(self._turns(replace(example, answer=example.answer or "?")), example)
            return replace(asked, closing=()) if example.answer else Encoded.of(asked.prompt, (self.end_token,))
        rendered = self.render(example)
        gap = " " if example.answer and not self.template else ""
        return self._continuing(self.tokens, rendered, gap + example.answer, (self.end_token,))

    def _continuing(self, tokenise: Callable[[str], Tokens], text: str, answer: str, end: Tokens) -> Encoded:
        # Many tokenizers spell a word differently at the start of a text, so take the answer from the whole.
        prompt, whole = tokenise(text), tokenise(text + answer)
        return Encoded.of(
            prompt, (*(whole[len(prompt) :] if whole[: len(prompt)] == prompt else self._pieces(answer)), *end)
        )

    def _cloze(self, example: Example) -> Encoded:
        answer = " " + example.answer.lstrip() if example.answer else ""
        row = self._continuing(self._raw, example.text.rstrip(), answer, () if answer else (self._end_of_text,))
        surplus = max(0, row.length - self.limit)
        require(surplus < len(row.prompt), self._no_room)
        return Encoded.of(row.prompt[surplus:], row.targets, was_cut=surplus > 0)

    def _fitting(self, example: Example, end: int, trained_from: int, expand: Expand) -> Encoded:
        """The turns up to `end`, with as much of their history as fits."""
        turns = example.messages
        first = next((at for at in range(trained_from, end) if is_trained(turns[at])), end)
        for start in [0, *[at for at in range(first) if turns[at]["role"] == "user"][1:]]:
            part = example.part(start, end, trained_from=trained_from)
            if (row := expand(part, self._conversation(part))).length <= self.limit:
                return replace(row, was_cut=start > 0)
        raise ParspError(f"turn {end} and what it answers take more than {self.limit} tokens. Raise max_tokens.")

    def _conversation(self, example: Example) -> Encoded:
        require(bool(self.template), "this model has no chat template for a conversation; set chat_template")
        turns = self._turns(example)
        if any(map(is_trained, turns)):
            return self._located(turns, example)
        return Encoded.of(self._located([*turns, ANSWERED], example, last_only=True).prompt, (self.end_token,))

    def _located(self, turns: list[Turn], example: Example, *, last_only: bool = False) -> Encoded:
        assert self.template
        tokens, spans = self.template.locate(turns, example.tools, self.tokens)
        trained = [0.0] * spans[-1][0].stop
        for span, weight in spans[-1:] if last_only else spans:
            trained[span.start : span.stop] = [weight] * len(span)
        return Encoded(tokens[: len(trained)], tuple(trained), closing=tokens[len(trained) :])

    def _turns(self, example: Example) -> list[Turn]:
        turns = list(example.messages)
        if not turns:
            text = "\n".join(filter(None, (heading(example.instruction, example.choices), example.prompt)))
            parts = [*({"type": kind} for kind, _ in example.files), {"type": "text", "text": text}]
            turns = [{"role": "user", "content": parts if example.files else text}]
            turns += [{"role": "assistant", "content": example.answer}] if example.answer else []
        system = self.settings.system
        has_own = turns[0]["role"] in ("system", "developer")
        return turns if system is None or has_own else [{"role": "system", "content": system}, *turns]

    def _shorten(self, text: list[int], keep: int, cut: str) -> str:
        head = keep if cut == "end" else (keep + 1) // 2
        parts = text[:head], text[len(text) - (keep - head) :]
        # A cut can fall inside a character that takes several tokens.
        return GAP.join(self.tokenizer.decode(part).strip("\ufffd") for part in parts if part)

    def _raw(self, text: str) -> Tokens:
        tokens = self.tokenizer(text, verbose=False)["input_ids"]
        is_closed = not self.template and tokens[-1:] == [self.tokenizer.eos_token_id]
        return tuple(tokens[:-1] if is_closed else tokens)

    def _pieces(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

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
    spellings: Mapping[str, str] = {}
    """What stands for each marker when a text is tokenised."""

    def tokens(self, rendered: str) -> Tokens:
        for marker, spelled in self.spellings.items():
            rendered = rendered.replace(marker, spelled)
        return super().tokens(rendered)

    def adds_special_tokens(self, rendered: str) -> bool:
        # As processors do.
        return not (self.tokenizer.bos_token and rendered.startswith(self.tokenizer.bos_token))
