"""From an example to tokens. Calibration, training and scoring all go through here."""

from typing import Any

from jinja2 import TemplateError

from parsp_mm.backbone.batches import Encoded
from parsp_mm.data import Example
from parsp_mm.errors import ParspError, first_line

GAP = " ... "
MARKER = "PARSPANSWER"


class Prompter:
    def __init__(self, tokenizer: Any, model_stops: int | list[int] | None, system: str | None, limit: int) -> None:
        self.tokenizer = tokenizer
        self.system = system
        self.limit = limit
        """Tokens in a whole row."""
        self.has_template = bool(getattr(tokenizer, "chat_template", None))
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
            return self._chat({"role": "user", "content": turn}, add_generation_prompt=True)
        return "\n\n".join(filter(None, (self.system, turn))) + "\nAnswer:"

    def encode(self, example: Example, max_text_tokens: int | None, cut: str) -> Encoded:
        text = self._pieces(example.prompt)
        keep = min(len(text), max_text_tokens or len(text), self.limit)
        while True:
            was_cut = keep < len(text)
            rendered = self.render(example, self._shorten(text, keep, cut) if was_cut else None)
            prompt = self._tokens(rendered)
            row = Encoded(prompt, (*self._answer_tokens(rendered, prompt, example.answer), self.end_token), was_cut)
            if row.length <= self.limit:
                return row
            keep -= row.length - self.limit
            if keep < 1:
                raise ParspError(
                    f"{example.origin or 'the prompt'}: its instruction and answer leave no room for the prompt "
                    f"in {self.limit} tokens. Raise max_tokens if the model allows it, or shorten the row."
                )

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    def _answer_tokens(self, rendered: str, prompt: tuple[int, ...], answer: str) -> tuple[int, ...]:
        if not answer:
            return ()
        answer = answer if self.has_template else f" {answer}"
        # Many tokenizers spell a word differently at the start of a text, so take the answer from the whole.
        whole = self._tokens(rendered + answer)
        return whole[len(prompt) :] if whole[: len(prompt)] == prompt else tuple(self._pieces(answer))

    def _shorten(self, text: list[int], keep: int, cut: str) -> str:
        head = keep if cut == "end" else (keep + 1) // 2
        parts = text[:head], text[len(text) - (keep - head) :]
        # A cut can fall inside a character that takes several tokens.
        return GAP.join(self.tokenizer.decode(part).strip("\ufffd") for part in parts if part)

    def _pieces(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _tokens(self, rendered: str) -> tuple[int, ...]:
        # A chat template writes its own start token.
        tokens = self.tokenizer(rendered, add_special_tokens=not self.has_template, verbose=False)["input_ids"]
        closed = not self.has_template and tokens[-1] == self.end_token
        return tuple(tokens[:-1] if closed else tokens)

    def _chat(self, *turns: dict[str, str], **options: bool) -> str:
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        try:
            return str(self.tokenizer.apply_chat_template([*system, *turns], tokenize=False, **options))
        except TemplateError as error:
            raise ParspError(f"the model's chat template refuses this prompt: {first_line(error)}") from error

    def _find_end_token(self) -> int:
        """The token with which the chat template closes an answer, which need not be the tokenizer's end of text."""
        if self.has_template:
            chat = self._chat({"role": "user", "content": "?"}, {"role": "assistant", "content": MARKER})
            for token in self._pieces(chat.rpartition(MARKER)[2]):
                if token in self.tokenizer.added_tokens_decoder and self.tokenizer.decode([token]).strip():
                    return token
        if self.tokenizer.eos_token_id is None:
            raise ParspError("the tokenizer has no end token, so the model could not learn where an answer stops")
        return int(self.tokenizer.eos_token_id)
