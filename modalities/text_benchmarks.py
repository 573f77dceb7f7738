"""Text benchmarks in their native layouts."""

import re
from dataclasses import replace
from pathlib import Path

from parsp_mm import Example, ParspError, Source, register_format
from parsp_mm.data.examples import composed
from parsp_mm.errors import require, unknown

from .layouts import expecting, is_on, json_value, visible_files
from .own_rows import read_own_rows
from .records import json_records
from .tables import headless_rows

LETTERS = ("A", "B", "C", "D")
CHOOSE_LETTER = "Answer the multiple-choice question with the letter of the right option."
ANSWER_ONLY = "Answer the question. Give only the answer."


@register_format("cl-benchmark")
def read_cl_benchmark(source: Source) -> list[Example]:
    """`<category>/<task>/<split>.json`, with the labels beside it and the category's instruction above it."""
    source.check()
    path = Path(source.location)
    columns = {"prompt": "sentence", "answer": "label"}
    rows = read_own_rows(Source(location=source.location, columns=columns, ignore_columns=["*"]))
    labels = json_value(path.with_name("labels.json"))
    require(isinstance(labels, list), f"{path.with_name('labels.json')}: expected a list of labels")
    labels = [composed(str(label).strip()) for label in labels]
    for row in rows:
        require(row.answer in labels, f"{row.origin}: the label '{row.answer}' is not in labels.json")
    instruction = _cl_instruction(path.resolve().parent.parent)
    # A category without an instruction has its question and options in every row.
    choices = labels if instruction else ()
    return [
        Example(row.prompt, row.answer, instruction=instruction, choices=choices, origin=row.origin) for row in rows
    ]


def _cl_instruction(category: Path) -> str:
    name = "instruction_config.json"
    places = [category.parent / name, category.parent.parent / "configs" / name]
    path = next((place for place in places if place.is_file()), None)
    if path is None:
        raise ParspError(f"the benchmark's instructions are missing: expected {places[0]} or {places[1]}")
    try:
        entries = json_value(path).get(category.name)
        return str(entries[0]["instruction"]).strip() if entries else ""
    except (AttributeError, KeyError, TypeError):
        raise ParspError(f"{path}: expected a list of instructions for each category") from None


@register_format("mmlu")
def read_mmlu(source: Source) -> list[Example]:
    """One `<subject>_<split>.csv`, or a split's folder of them; the option `subjects` picks some."""
    source.check(options=["subjects"])
    path = Path(source.location)
    files = {_subject(file): file for file in (sorted(path.glob("*.csv")) if path.is_dir() else [path])}
    wanted = source.options.get("subjects") or list(files)
    examples = []
    for subject in [wanted] if isinstance(wanted, str) else wanted:
        require(subject in files, f"{path}: {unknown('subject', subject, files)}")
        for where, cells in headless_rows(files[subject], 6):
            require(
                len(cells) == 6, f"{where}: expected a question, four options and a letter, found {len(cells)} cells"
            )
            question, *options, answer = (cell.strip() for cell in cells)
            require(bool(question), f"{where}: the question is empty")
            require(answer.upper() in LETTERS, f"{where}: the answer must be A, B, C or D, not '{answer}'")
            lines = [question, *(f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=True))]
            examples.append(Example("\n".join(lines), answer.upper(), instruction=CHOOSE_LETTER, origin=where))
    return examples


@register_format("gsm8k")
def read_gsm8k(source: Source) -> list[Example]:
    """A split's file, or the hub copy. With the option `final_only`, the answer is the number without the working."""
    source.check(options=["final_only", "subset"])
    hub = {name: value for name, value in source.options.items() if name == "subset"}
    examples = []
    for row in read_own_rows(replace(source, options=hub)):
        working, mark, number = re.sub(r"<<.*?>>", "", row.answer).rpartition("####")
        require(bool(mark and number.strip()), f"{row.origin}: the answer does not end in `#### <number>`")
        number = number.strip().replace(",", "")
        examples.append(replace(row, answer=number if is_on(source, "final_only") else f"{working}#### {number}"))
    return examples


@register_format("trace")
def read_trace(source: Source) -> list[Example]:
    """`<task>/<split>.json`. A first line that all rows share is the instruction, which is never cut."""
    rows = read_own_rows(source)
    first = rows[0].prompt.partition("\n")[0] if rows else ""
    if not all(row.prompt.startswith(f"{first}\n") for row in rows):
        return rows
    return [replace(row, instruction=first, prompt=row.prompt.removeprefix(f"{first}\n")) for row in rows]


@register_format("bbh")
def read_bbh(source: Source) -> list[Example]:
    """One `<task>.json`, or a folder of them."""
    parts = (replace(source, location=str(path)) for path in _files(source, "*.json"))
    return [replace(row, instruction=ANSWER_ONLY) for part in parts for row in read_own_rows(part)]


@register_format("agieval")
def read_agieval(source: Source) -> list[Example]:
    """One `<task>.jsonl`, or a folder of them. Rows with several right options are left out."""
    source.check()
    examples = []
    for where, row in (record for path in _files(source, "*.jsonl") for record in json_records(path, bool)):
        with expecting(where, "a `question` with `options` and a `label`, or with an `answer`"):
            options, answer = row.get("options") or [], row.get("label") or row["answer"]
            if not options or len(answer) == 1:
                require(bool(question := (row["question"] or "").strip()), f"{where}: the question is empty")
                prompt = "\n".join(filter(None, (row.get("passage"), question, *options)))
                instruction = CHOOSE_LETTER if options else ANSWER_ONLY
                examples.append(Example(prompt, "".join(answer), instruction=instruction, origin=where))
    return examples


def _files(source: Source, pattern: str) -> list[Path]:
    path = Path(source.location)
    return visible_files(path, pattern) if path.is_dir() else [path]


def _subject(file: Path) -> str:
    subject, _, split = file.stem.rpartition("_")
    return subject if split in ("dev", "val", "test") else file.stem
