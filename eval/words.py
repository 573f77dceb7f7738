"""The words of a text in any script, by Unicode's tables in `regex`. `re` would break a word at a vowel sign."""

import regex

from parsp_mm import Example
from parsp_mm.data.examples import composed

# Chinese, Japanese, and Thai with its neighbours. As is usual in scoring them, each character counts as a word.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}]"
# Korean has spaces, but joins its particles to the word before them.
_SYLLABIC = rf"[{_UNSPACED}\p{{Hangul}}]"
_EMOJI = r"(?=[\p{Extended_Pictographic}\p{Regional_Indicator}])\X"
_NUMBER = r"(?:(?<![\w)-])-)?(?:\d+|(?<![\w.])\.\d+)(?:[.,:/\u066b]\d+)*"
_SYMBOL = r"[[\p{S}%&@]--`]|(?<=\p{L})#"

UNSPACED = regex.compile(rf"(?={_UNSPACED})\X")
SET_APART = regex.compile(rf"{UNSPACED.pattern}|(?=\p{{P}})[\p{{East_Asian_Width=W}}\p{{East_Asian_Width=F}}]")
PLAIN_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+")
WORD = regex.compile(
    rf"(?V1){_EMOJI}|{_NUMBER}|(?={_SYLLABIC})\X|[[\p{{L}}\p{{N}}]--{_SYLLABIC}][[\p{{L}}\p{{M}}\p{{N}}]--{_SYLLABIC}]*"
    rf"|{_SYMBOL}"
)
THOUSANDS = regex.compile(r"-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")


def accepted(example: Example) -> list[str]:
    """Every answer that is right."""
    return [text for text in dict.fromkeys((example.answer, *example.answers)) if text] or [""]


def folded(text: str) -> str:
    """Without what no reader takes for another answer: letter case, outer spaces, and how a sign is encoded."""
    plain = text.strip().replace("\N{MINUS SIGN}", "-").replace("\N{VARIATION SELECTOR-16}", "")
    return composed(plain.casefold())


def spaced(text: str) -> str:
    """With spaces around the characters and punctuation of a script that has none between its words."""
    return SET_APART.sub(r" \g<0> ", composed(text))


def plain_words(text: str) -> list[str]:
    """Letters and digits alone, as ROUGE counts them."""
    return PLAIN_WORD.findall(spaced(text).lower())


def words(text: str) -> list[str]:
    """Words, whole numbers with their signs, symbols and emoji. Punctuation counts only where there is nothing else."""
    found = WORD.findall(plain := folded(text))
    return [word.replace(",", "") if THOUSANDS.fullmatch(word) else word for word in found] or plain.split()


def begins_with(text: str, start: str) -> bool:
    """Up to the end of a word: 3.14 does not begin with 3."""
    text, start = folded(text), folded(start)
    if not (start and text.startswith(start)):
        return False
    following = next((word for word in WORD.finditer(text) if word.end() > len(start)), None)
    return following is None or following.start() >= len(start)


def place_of(wanted: list[str], among: list[str]) -> int | None:
    """Where some words first occur, one after another."""
    # A search of the text takes linear time, and no word holds a space.
    text = f" {' '.join(among)} "
    at = text.find(f" {' '.join(wanted)} ") if wanted else -1
    return text.count(" ", 0, at) if at >= 0 else None
