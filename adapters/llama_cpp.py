"""From a checkpoint to what llama.cpp and Ollama load, by llama.cpp's own converter."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from parsp_mm.console import notice
from parsp_mm.errors import ParspError, require
from parsp_mm.model.prompts import Prompter
from parsp_mm.model.served_files import edit_json

from .modelfile import modelfile

CONVERTER, WEIGHTS = "convert_hf_to_gguf.py", "model.gguf"
TYPES = {None: "f16", "bfloat16": "bf16", "float32": "f32"}


def find_converter() -> Path:
    if home := os.environ.get("LLAMA_CPP"):
        require(Path(home, CONVERTER).is_file(), f"LLAMA_CPP names {home}, which has no {CONVERTER}")
        return Path(home, CONVERTER)
    if found := shutil.which(CONVERTER):
        return Path(found)
    raise ParspError(
        f"--gguf needs llama.cpp's {CONVERTER}, which most packages of llama.cpp leave out. Run `git clone --depth 1 "
        "https://github.com/ggml-org/llama.cpp` and `pip install sentencepiece`, and set LLAMA_CPP to that folder."
    )


class LlamaCpp:
    usage = f"llama-server -m {WEIGHTS} --temp 0\nollama create my-model && ollama run my-model"

    def __init__(self) -> None:
        self._converter = find_converter()

    def convert(self, checkpoint: Path, folder: Path, prompter: Prompter, dtype: str | None) -> None:
        """It changes the checkpoint's small files."""
        # llama.cpp stops at one end token, and at others only if it knows their names.
        end = prompter.end_token
        edit_json(checkpoint / "tokenizer_config.json", lambda config: config.update(eos_token=prompter.decode([end])))
        edit_json(checkpoint / "config.json", lambda config: config.update(eos_token_id=end))
        notice("Converting to GGUF")
        command = [sys.executable, str(self._converter), str(checkpoint), "--outfile", str(folder / WEIGHTS)]
        _run([*command, "--outtype", TYPES[dtype]], "llama.cpp's converter failed")
        if program := shutil.which("llama-simple"):
            _run(
                [program, "-m", str(folder / WEIGHTS), "-n", "1", "a"], "llama.cpp cannot run what its converter wrote"
            )
        else:
            notice("llama.cpp's programs are not on PATH, so the file has not been tried.")
        (folder / "Modelfile").write_text(modelfile(prompter, WEIGHTS), "utf-8")


def _run(command: list[str], failure: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    lines = done.stderr.strip().splitlines() or [f"status {done.returncode}"]
    reason = next((line for line in lines if "error loading" in line), lines[-1])
    require(done.returncode == 0, f"{failure}: {reason[:400]}")
