"""Speech data sets in their native layouts. With the option `as_text`, a row has the words in place of the clip."""

import re
from dataclasses import replace
from pathlib import Path

from parsp_mm import Example, Source, register_format
from parsp_mm.errors import require

from .files import read_text
from .layouts import expecting, is_on, is_table, json_value, media_path, plain_name, table_records, visible_files
from .tables import csv_records

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
FIRST_TRAINING_TAKE = 5


def spoken_or_written(source: Source, example: Example, words: str) -> Example:
    return replace(example, prompt=words, audio=None) if is_on(source, "as_text") else example


@register_format("minds14")
def read_minds14(source: Source) -> list[Example]:
    """`text/<locale>.csv` beside `audio/`, or the hub copy. The option `transcribe` asks for words, not the intent."""
    source.check(options=["as_text", "transcribe", "subset"])
    path = Path(source.location)
    if is_table(source):
        records, keys, folder = table_records(source), ("audio", "transcription", "intent_class"), path.parent
    else:
        keys, folder = ("filepath", "text_asr", "intent"), path.absolute().parent.parent / "audio"
        records = list(csv_records(path, lambda names: set(keys) <= set(map(plain_name, names))))
    examples = []
    for where, row in records:
        with expecting(where, f"the columns {', '.join(keys)}"):
            cells = {plain_name(name): value for name, value in row.items()}
            clip, words, intent = (cells[key] for key in keys)
            answer = words.strip() if is_on(source, "transcribe") else intent.strip().lower().replace("_", " ")
        example = Example("", answer, audio=media_path(where, clip, folder), origin=where)
        examples.append(spoken_or_written(source, example, words.strip()))
    if is_on(source, "transcribe"):
        return examples
    intents = sorted({example.answer for example in examples})
    return [replace(example, choices=intents) for example in examples]


@register_format("librispeech")
def read_librispeech(source: Source) -> list[Example]:
    """Any folder above the `*.trans.txt` files, or the hub copy. Transcripts are lower-cased; a reader is a group."""
    source.check(options=["as_text", "subset"])
    rows = []
    if is_table(source):
        for where, row in table_records(source):
            with expecting(where, "`audio` and `text`"):
                clip = media_path(where, row["audio"], Path(source.location).parent)
                rows.append((where, clip, row["text"], str(row.get("speaker_id", ""))))
    else:
        for path in visible_files(Path(source.location).absolute(), "**/*.trans.txt"):
            for number, line in enumerate(read_text(path).split("\n"), start=1):
                if parts := line.split(maxsplit=1):
                    name, where = parts[0], f"{path}, line {number}"
                    rows.append((where, path.with_name(f"{name}.flac"), "".join(parts[1:]), name.partition("-")[0]))
    return [
        spoken_or_written(source, Example("", words, audio=clip, group=reader, origin=where), words)
        for where, clip, text, reader in rows
        for words in [text.strip().lower()]
    ]


@register_format("spoken-digits")
def read_spoken_digits(source: Source) -> list[Example]:
    """A folder of `<digit>_<speaker>_<take>.wav`. `#test` is takes 0-4 and `#train` the rest, as the set rules."""
    source.check(options=["as_text"], parts=["train", "test"])
    examples = []
    for path in visible_files(Path(source.location).absolute(), "**/*.wav"):
        found = re.fullmatch(r"([0-9])_(.+)_([0-9]+)", path.stem)
        require(found is not None, f"{path}: expected a name like 7_jackson_32.wav")
        assert found is not None
        if source.part in ("", "train" if int(found[3]) >= FIRST_TRAINING_TAKE else "test"):
            example = Example("", DIGITS[int(found[1])], audio=path, group=found[2], origin=str(path))
            examples.append(spoken_or_written(source, example, example.answer))
    return examples


@register_format("speech-to-intent")
def read_speech_to_intent(source: Source) -> list[Example]:
    """Picovoice's `label/label.json` beside `speech/clean/`. The answer is the option `slot`, or else the intent."""
    source.check(options=["slot"])
    path, slot = Path(source.location).absolute(), source.options.get("slot")
    with expecting(path, "an intent and slots for each file name"):
        labels = {name: row["slots"].get(slot) if slot else row["intent"] for name, row in json_value(path).items()}
        return [
            Example("", label.strip(), audio=path.parent.parent / "speech/clean" / name, origin=f"{path}, {name}")
            for name, label in labels.items()
            if label
        ]
