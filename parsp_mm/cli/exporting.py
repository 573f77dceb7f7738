"""The command that ships a stored run."""

from pathlib import Path
from typing import Annotated

import typer

from parsp_mm.cli.options import After, Device, Model, Run, Trust, app


@app.command()
def export(
    folder: Run,
    out: Annotated[Path, typer.Argument(help="A new folder for the checkpoint or adapter.")],
    lora: Annotated[bool, typer.Option("--lora", help="A PEFT adapter for the base model.")] = False,
    rank: Annotated[int | None, typer.Option(help="Of the adapter. By default, as high as makes it exact.")] = None,
    dtype: Annotated[str | None, typer.Option(help="Round the checkpoint to bfloat16 or float32.")] = None,
    gguf: Annotated[bool, typer.Option("--gguf", help="A GGUF file, with a Modelfile.")] = False,
    after: After = None,
    model: Model = None,
    device: Device = "cpu",
    trust_code: Trust = False,
) -> None:
    """Write a checkpoint, a LoRA adapter or a GGUF file, verified against the run, with a model card."""
    from parsp_mm.store.exporting import require_free
    from parsp_mm.training.course import Course
    from parsp_mm.training.shipping import require_fitting, ship

    require_free(out)
    require_fitting(lora=lora, rank=rank, dtype=dtype, gguf=gguf)
    course = Course.open(folder, model, device, trust_code, after, reading_only=True)
    ship(course, out, lora=lora, rank=rank, dtype=dtype, gguf=gguf)
    print(out)
