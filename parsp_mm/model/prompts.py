"""From an example to tokens. Calibration, training and scoring all go through here."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from parsp_mm.data.examples import Example
from parsp_mm.errors import ParspError, first_line
from parsp_mm.model.batches import Encoded

GAP = " ... "
MARKER = "PARSPANSWER"

Tokens = tuple[int, ...]


class Prompter:
    def __init__(
        self, processor: Any, model_stops: int | list[int] | None, system: str | None, limit: int, opening: str = ""
    ) -> None:
        self.tokenizer = tokenizer = getattr(processor, "tokenizer", processor)
        self.opening = opening
        self.template = self._template_of(processor)
        self.system = system
        self.limit = limit
        """Tokens in a whole row."""
        self.has_template = bool(self.template)
        self.end_token = self._find_end_token()
        shipped = [model_stops] if isinstance(model_stops, int) else model_stops or []
        stops = [self.end_token, tokenizer.eos_token_id, *shipped]
        self.stop_tokens: list[int] = [token for token in dict.fromkeys(stops) if token is not None]
        self.filler: int = self.end_token if tokenizer.pad_token_id is None else tokenizer.pad_token_id

    def render(self, example: Example, text: str | None = None) -> str:
        """Everything that the model reads before it answers; `text` stands in for the prompt."""
        options = f"Options: {', '.join(example.choices)}" if example.choices else ""
        turn = "\n".join(filter(None, (example.instruction, options, example.prompt if text is None else text)))
        if self.has_template:
            return self._chat(self._turn("user", turn, example), add_generation_prompt=True) + self.opening
        return "\n\n".join(filter(None, (self.system, turn))) + "\nAnswer:" + self.opening

    def encode(
        self, example: Example, max_text_tokens: int | None, cut: str, expand: Callable[[Tokens], Tokens] = tuple
    ) -> Encoded:
        """`expand` makes room in the prompt for a medium."""
        text = self._pieces(example.prompt)
        keep = min(len(text), max_text_tokens or len(text), self.limit)
        while True:
            was_cut = keep < len(text)
            rendered = self.render(example, self._shorten(text, keep, cut) if was_cut else None)
            prompt = self.tokens(rendered)
            targets = (*self._answer_tokens(rendered, prompt, example.answer), self.end_token)
            row = Encoded.of(expand(prompt), targets, was_cut=was_cut)
            if row.length <= self.limit:
                return row
            keep -= row.length - self.limit
            if keep < 1:
                raise ParspError(
                    f"{example.origin or 'the prompt'}: its instruction and answer leave no room for the prompt "
                    f"in {self.limit} tokens. Raise max_tokens if the model allows it, or shorten the row."
                )

    def tokens(self, rendered: str) -> Tokens:
        special = self.adds_special_tokens(rendered)
        tokens = self.tokenizer(rendered, add_special_tokens=special, verbose=False)["input_ids"]
        closed = not self.has_template and tokens[-1] == self.end_token
        return tuple(tokens[:-1] if closed else tokens)

    def adds_special_tokens(self, rendered: str) -> bool:
        # A chat template writes its own start token.
        return not self.has_template

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    def _answer_tokens(self, rendered: str, prompt: Tokens, answer: str) -> Tokens:
        if not answer:
            return ()
        answer = self._gap_before_answer + answer
        # Many tokenizers spell a word differently at the start of a text, so take the answer from the whole.
        whole = self.tokens(rendered + answer)
        return whole[len(prompt) :] if whole[: len(prompt)] == prompt else tuple(self._pieces(answer))

    def _shorten(self, text: list[int], keep: int, cut: str) -> str:
        head = keep if cut == "end" else (keep + 1) // 2
        parts = text[:head], text[len(text) - (keep - head) :]
        # A cut can fall inside a character that takes several tokens.
        return GAP.join(self.tokenizer.decode(part).strip("\ufffd") for part in parts if part)

    def _pieces(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    @property
    def _gap_before_answer(self) -> str:
        return "" if self.has_template else " "

    def _template_of(self, processor: Any) -> Any:
        return getattr(self.tokenizer, "chat_template", None)

    def _turn(self, role: str, text: str, example: Example | None = None) -> dict[str, Any]:
        return {"role": role, "content": text}

    def _chat(self, *turns: dict[str, Any], **options: Any) -> str:
        system = [] if self.system is None else [self._turn("system", self.system)]
        try:
            return str(self.tokenizer.apply_chat_template([*system, *turns], tokenize=False, **options))
        except TemplateError as error:
            raise ParspError(f"the model's chat template refuses this prompt: {first_line(error)}") from error

    def _find_end_token(self) -> int:
        """The token with which the chat template closes an answer, which need not be the tokenizer's end of text."""
        if self.has_template:
            chat = self._chat(self._turn("user", "?"), self._turn("assistant", MARKER))
            for token in self._pieces(chat.rpartition(MARKER)[2]):
                if token in self.tokenizer.added_tokens_decoder and self.tokenizer.decode([token]).strip():
                    return token
        if self.tokenizer.eos_token_id is None:
            raise ParspError("the tokenizer has no end token, so the model could not learn where an answer stops")
        return int(self.tokenizer.eos_token_id)


class MediaPrompter(Prompter):
    """Through a processor's chat template, whose turns are lists of parts. The medium comes first."""

    def adds_special_tokens(self, rendered: str) -> bool:
        # As processors do.
        return not (self.tokenizer.bos_token and rendered.startswith(self.tokenizer.bos_token))

    @cached_property
    def _gap_before_answer(self) -> str:
        question = self._turn("user", "?")
        before = self._chat(question, self._turn("assistant", MARKER)).partition(MARKER)[0]
        gap = before.removeprefix(self._chat(question, add_generation_prompt=True))
        return gap if gap.isspace() and not self.opening else ""

    def _template_of(self, processor: Any) -> Any:
        templates = processor.chat_template
        return templates["default"] if isinstance(templates, dict) else templates

    def _turn(self, role: str, text: str, example: Example | None = None) -> dict[str, Any]:
        media = [{"type": kind, kind: ""} for kind in ("image", "audio") if getattr(example, kind, None)]
        return {"role": role, "content": [*media, {"type": "text", "text": text}]}

    def _chat(self, *turns: dict[str, Any], **options: Any) -> str:
        return super()._chat(*turns, chat_template=self.template, **options)
