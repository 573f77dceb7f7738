"""The published chat templates that TRL ships, on the tiny tokenizer, and conversations for them."""

import re
from itertools import groupby
from pathlib import Path

import trl

import tiny
from parsp_mm import Learner
from parsp_mm.model.prompts import Prompter, Prompting

REAL = {path.stem: path for path in sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))}
ADDED = r"<[|｜][^\s<>'\"]+>|<[a-z_]+\|>|</?(?:\w+_of_\w+|think|tool_call|tool_response|s|assistant)>|\[/?[A-Z_]{4,}\]"  # noqa: RUF001
FIELDS = {"id": "integer", "fast": "boolean", "note": "string", "code": "string", "from": "object"}
SCHEMA = {key: {"type": kind, "description": "One"} for key, kind in FIELDS.items()}
SCHEMA = {"type": "object", "properties": SCHEMA, "required": ["id"]}
TOOLS = [{"type": "function", "function": {"name": "track", "description": "Find it", "parameters": SCHEMA}}]


def turn(role, content, **others):
    return {"role": role, "content": content, **others}


def call(name="track", /, **arguments):
    return {"id": "abcdefghi", "type": "function", "function": {"name": name, "arguments": arguments}}


CHAT = [turn("user", "FIRST"), turn("assistant", "Alpha"), turn("user", "SECOND"), turn("assistant", "Beta")]
CALLING = [
    turn("user", "FIRST"),
    turn("assistant", "", tool_calls=[call(id=7319)]),
    turn("tool", "SECOND", name="track", tool_call_id="abcdefghi"),
    turn("assistant", "Beta"),
]


def tokenizer(name=None):
    """Of a template's name or text."""
    source = REAL[name].read_text() if name in REAL else name or tiny.TEMPLATE
    words = tiny.tokenizer(source)
    words.add_tokens(sorted(set(re.findall(ADDED, source))), special_tokens=True)
    return words


def prompter(name=None, limit=9000, words=None, **settings):
    return Prompter(words or tokenizer(name), 0, Prompting(max_tokens=limit, **settings), limit)


def learner(name, end, positions=1024, **settings):
    words = tokenizer(name)
    words.eos_token = end
    sizes = {"vocab_size": max(len(words), tiny.VOCABULARY), "max_position_embeddings": positions}
    return Learner(tiny.model(**sizes, eos_token_id=words.eos_token_id), words, **settings)


def trained_runs(row):
    """The tokens before each trained stretch, and the stretch."""
    at = 0
    for is_trained, run in groupby(row.trained, key=bool):
        start, at = at, at + len(list(run))
        if is_trained:
            yield list(row.tokens[:start]), list(row.tokens[start:at])


def trained_texts(of, *rows):
    return [of.decode(targets) for row in rows for _, targets in trained_runs(row)]
