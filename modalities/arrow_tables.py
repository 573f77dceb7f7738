"""Records of Parquet files and of hub data sets. Class labels come as their names, and an unlabelled row's as None."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from parsp_mm.errors import ParspError, first_line

from .files import check_growth, read_bytes
from .records import Record

# What a value takes once it is a Python object.
BYTES_PER_VALUE = 32
ROWS_PER_BATCH = 1024


def parquet_records(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        content = pyarrow.py_buffer(read_bytes(path))
        file = pyarrow.parquet.ParquetFile(content)
        _check_size(path, content, file.metadata)
        features = {}
        if b"huggingface" in (file.schema_arrow.metadata or {}):
            import datasets

            features = datasets.Features.from_arrow_schema(file.schema_arrow)
        yield from _records(file.iter_batches(ROWS_PER_BATCH), features, str(path))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise ParspError(f"{path}: not a readable Parquet file: {first_line(error)}") from error


def _check_size(path: Path, content: Any, metadata: Any) -> None:
    """A value that is repeated is stored once, so a few hundred bytes can stand for gigabytes."""
    import pyarrow.parquet

    groups = [metadata.row_group(at) for at in range(metadata.num_row_groups)]
    chunks = [group.column(at) for group in groups for at in range(group.num_columns)]
    size = sum(BYTES_PER_VALUE * chunk.num_values + chunk.total_uncompressed_size for chunk in chunks)
    check_growth(path, size := size + metadata.num_rows * sum(column.length for column in metadata.schema))
    repeating = {chunk.path_in_schema for chunk in chunks if chunk.has_dictionary_page}
    file = pyarrow.parquet.ParquetFile(content, read_dictionary=sorted(repeating))
    for at in range(len(groups)):
        size += sum(_repeated_bytes(part) for column in file.read_row_group(at).columns for part in column.chunks)
        check_growth(path, size)


def _repeated_bytes(array: Any) -> int:
    """What writing out its dictionaries would add."""
    import pyarrow
    import pyarrow.compute

    if isinstance(array, pyarrow.DictionaryArray):
        lengths = pyarrow.compute.binary_length(array.dictionary.cast(pyarrow.large_binary()))
        return max(0, (pyarrow.compute.sum(lengths.take(array.indices)).as_py() or 0) - array.dictionary.nbytes)
    if isinstance(array, pyarrow.StructArray):
        return sum(map(_repeated_bytes, array.flatten()))
    return _repeated_bytes(array.values) if pyarrow.types.is_nested(array.type) else 0


def hub_records(name: str, subset: str | None, split: str) -> Iterator[Record]:
    import datasets

    try:
        dataset = datasets.load_dataset(name, subset, split=split)
    except Exception as error:  # The library raises a dozen unrelated kinds.
        # It wraps the real cause, such as a missing decoder, in an error that says nothing.
        causes = ": ".join(first_line(one) for one in (error, error.__cause__) if one)
        raise ParspError(f"cannot load split '{split}' of data set '{name}': {causes}") from error
    return _records(dataset.with_format("arrow").iter(ROWS_PER_BATCH), dataset.features, f"{name}, {split}")


def _records(batches: Iterable[Any], features: dict[str, Any], where: str) -> Iterator[Record]:
    labels = {column: dict(enumerate(one.names)) for column, one in features.items() if hasattr(one, "int2str")}
    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
        yield f"{where}, row {number}", row | {column: names.get(row[column]) for column, names in labels.items()}
