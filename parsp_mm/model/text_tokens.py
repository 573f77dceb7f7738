"""From text to tokens and back, whatever a tokenizer adds at the start or merges at a seam."""

from collections.abc import Callable, Mapping
from typing import Any

from parsp_mm.model.control_tokens import across_breaks
from parsp_mm.model.templates import ChatTemplate, Tokens

GAP = " ... "


class TextTokens:
    tokenizer: Any
    template: ChatTemplate | None
    spellings: Mapping[str, str] = {}
    """What stands for each medium's marker when a text is tokenised."""
    _is_cut: bool
    """Under prompt rule 1."""

    def tokens(self, rendered: str) -> Tokens:
        for marker, spelled in self.spellings.items():
            rendered = rendered.replace(marker, spelled)
        first = self._raw if self.adds_special_tokens(rendered) else self._pieces
        return across_breaks(rendered, first, self._within_text)

    def adds_special_tokens(self, rendered: str) -> bool:
        # A chat template writes its own start token.
        return not self.template

    def decode(self, tokens: list[int]) -> str:
        """With the special tokens, since an answer may be one."""
        return str(self.tokenizer.decode(tokens))

    @property
    def start_tokens(self) -> Tokens:
        """What the tokenizer puts before any text."""
        tokens = self._raw("a")
        return tokens[: tokens.index(self._pieces("a")[0])]

    def _following(self, tokenise: Callable[[str], Tokens], text: str, *others: str) -> list[Tokens]:
        """Each text's tokens. Many tokenizers spell a word differently at the start, so they come from the whole."""
        found = [before := tokenise(text)]
        for other in others:
            whole = tokenise(text := text + other) if other else before
            is_apart = whole[: len(before)] == before
            found.append(whole[len(before) :] if is_apart else across_breaks(other, self._pieces, self._within_text))
            before = whole
        return found

    def _shorten(self, text: list[int], keep: int, cut: str) -> str:
        head = keep if cut == "end" else (keep + 1) // 2
        parts = text[:head], text[len(text) - (keep - head) :]
        # A cut can fall inside a character that takes several tokens.
        return GAP.join(self.tokenizer.decode(part).strip("\ufffd") for part in parts if part)

    def _raw(self, text: str) -> Tokens:
        tokens = self.tokenizer(text, verbose=False)["input_ids"]
        if not self._is_cut and tokens[:2] == [self.tokenizer.bos_token_id] * 2:
            del tokens[0]
        is_closed = not self.template and tokens[-1:] == [self.tokenizer.eos_token_id]
        return tuple(tokens[:-1] if is_closed else tokens)

    def _within_text(self, text: str) -> Tokens:
        """Without the space that some tokenizers put at the start."""
        line, whole = self._pieces("\n"), self._pieces("\n" + text)
        return tuple(whole[len(line) :] if whole[: len(line)] == line else self._pieces(text))

    def _pieces(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
