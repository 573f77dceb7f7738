"""A folder of clips or pictures for each label, as in Speech Commands."""

from pathlib import Path

from parsp_mm import Example, Source, register_format

from .files import read_text
from .layouts import visible_files
from .speech import spoken_or_written

KINDS = {
    **dict.fromkeys((".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff", ".aif", ".m4a"), "audio"),
    **dict.fromkeys((".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".heic"), "image"),
}
LISTS = {"validation": "validation_list.txt", "test": "testing_list.txt"}


@register_format("label-folders")
def read_label_folders(source: Source) -> list[Example]:
    """With Speech Commands' two lists, `#train`, `#validation` and `#test` are its official splits."""
    folder = Path(source.location).absolute()
    listed = {
        name: part
        for part, file in LISTS.items()
        if (folder / file).is_file()
        for name in read_text(folder / file).split()
    }
    source.check(options=["as_text"], parts=["train", *LISTS] if listed else [])
    examples = []
    for path in visible_files(folder, "*/**/*"):
        name, kind = path.relative_to(folder), KINDS.get(path.suffix.lower())
        is_wanted = source.part in ("", listed.get(name.as_posix(), "train"))
        if kind and is_wanted and name.parts[0] != "_background_noise_":
            label = name.parts[0].replace("_", " ").strip()
            speaker = path.stem.partition("_nohash_")[0] if "_nohash_" in path.stem else name.as_posix()
            image, audio = (path, None) if kind == "image" else (None, path)
            example = Example("", label, image=image, audio=audio, group=speaker, origin=str(path))
            examples.append(spoken_or_written(source, example, label) if audio else example)
    return examples
