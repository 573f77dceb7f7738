"""Folders of media with a table beside them: the hub's `imagefolder` and `audiofolder`, and Common Voice."""

from dataclasses import replace
from pathlib import Path

from parsp_mm import Example, Source, register_format
from parsp_mm.errors import require

from .label_folders import read_label_folders
from .own_rows import read_own_rows

TABLES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def _read(kind: str, source: Source) -> list[Example]:
    """`#train` is the folder of that name. Without a table, the folders' names are the answers."""
    folder = Path(source.location) / source.part
    require(folder.is_dir(), f"{folder}: no such folder")
    inner = replace(source, location=str(folder), part="")
    if not (tables := [folder / name for name in TABLES if (folder / name).is_file()]):
        return read_label_folders(inner)
    return read_own_rows(replace(inner, location=str(tables[0]), columns={kind: "file_name", **source.columns}))


@register_format("imagefolder")
def read_imagefolder(source: Source) -> list[Example]:
    return _read("image", source)


@register_format("audiofolder")
def read_audiofolder(source: Source) -> list[Example]:
    return _read("audio", source)


@register_format("common-voice")
def read_common_voice(source: Source) -> list[Example]:
    """One of a language's `.tsv` files, beside `clips/`. A speaker is a group."""
    columns = {"audio": "path", "answer": "sentence", "group": "client_id", **source.columns}
    return read_own_rows(replace(source, columns=columns, options={"media": "clips", **source.options}))
