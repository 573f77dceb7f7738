"""Peak memory against the rows' length, and against what `--dry-run` expects."""

import json
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from parsp_mm import Learner
from parsp_mm.studies.grid import dry_run, plan_runs, run_cells

from .harness import DTYPE, MODEL, Figures, Results, alone, empty_cache
from .random_models import TINY, random_llama, random_task


def _taught(rows: int, shared_words: int, own_words: int) -> Figures:
    Learner(*random_llama(TINY), training={"epochs": 1}).learn(
        replace(random_task(rows, shared_words, own_words), test=None)
    )
    return {}


def long_rows(words: int = 2000) -> Results:
    def peak(*sizes: int) -> float:
        return float(alone(_taught, *sizes)["peak GiB"])

    # The first run fills the cache of what is done once for a base model.
    least = min(peak(16, 10, 10) for _ in range(2))
    yield {"shared words": words, "GiB more than with ten": peak(16, words, 10) - least}
    short, long = (peak(16, 10, own) - least for own in (words // 5, 2 * words))
    yield {"own words": 2 * words, "GiB more than with ten": long, "times that of a tenth the length": long / short}


def _estimated(words: int, method: Figures) -> Figures:
    with TemporaryDirectory() as name, empty_cache():
        # The model's tokenizer cuts each of these words into four tokens.
        rows = random_task(16, 0, words // 4).rows("train")
        (folder := Path(name)).joinpath("rows.jsonl").write_text("\n".join(json.dumps(row.to_dict()) for row in rows))
        config = {"model": MODEL, "dtype": DTYPE, "method": method, "training": {"epochs": 1}}
        (folder / "c.yaml").write_text(json.dumps(config | {"tasks": [{"name": "rows", "train": "rows.jsonl"}]}))
        cells = plan_runs(str(folder / "c.yaml"))
        expected = dry_run(cells, None).rows[0][-1]
        run_cells(cells, folder / "run")
    return {**method, "tokens a row": words, "estimated GiB": expected}


def estimates(tokens: int = 400) -> Results:
    yield alone(_estimated, tokens // 10, {"name": "parsp"})
    yield alone(_estimated, tokens, {"name": "parsp"})
    yield alone(_estimated, tokens, {"name": "lora"})
    yield alone(_estimated, tokens // 4, {"name": "full"})
    yield alone(_estimated, tokens // 4, {"name": "parsp", "projection": "hard"})
