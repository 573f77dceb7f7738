"""The Python that loads an export and asks it. The card shows it, and the export is verified by running it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from parsp_mm.model.backbone import Backbone

ASKING = """\


def generate(messages, tools=None, **options):
    inputs = processor.apply_chat_template(
        messages, tools=tools, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    ).to(model.device)
    return inputs["input_ids"].shape[1], model.generate(**inputs, **options)
"""
USE = """\


start, tokens = generate([{{"role": "user", "content": {content}}}], max_new_tokens={limit})
reply = processor.decode(tokens[0, start:], skip_special_tokens=True)
"""


def shareable(base: str) -> str:
    """A folder by its way from the working directory, unless that would spell out where things lie on this machine."""
    if not Path(base).is_absolute():
        return base
    if Path(base).anchor == Path.cwd().anchor:
        shared = Path(os.path.commonpath([base, Path.cwd()]))
        if shared != Path(shared.anchor) and shared not in Path.home().parents:
            return Path(os.path.relpath(base)).as_posix()
    return Path(base).name


@dataclass(frozen=True)
class Recipe:
    backbone: Backbone
    dtype: str
    base: str | None = None
    """Of an adapter."""
    revision: str | None = None

    def snippet(self) -> str:
        places = ['folder, device = ".", "cpu"', *([] if self.base is None else [f"base = {self.base!r}"])]
        imports, loading = self._imports(), self._loading()
        content = '[{"type": "text", "text": "Hello!"}]' if self.backbone.media else '"Hello!"'
        use = USE.format(content=content, limit=256)
        return "\n".join([*imports, "", *places, f'dtype = "{self.dtype}"', *loading, ""]) + ASKING + use

    def run(self, **places: str | None) -> dict[str, Any]:
        """The names that the snippet defines, given its `folder`, `device`, `base` and `dtype`."""
        names: dict[str, Any] = dict(places)
        exec("\n".join([*self._imports(), *self._loading(), ASKING]), names)
        return names

    def _imports(self) -> list[str]:
        # Classes that transformers lacks register themselves on import.
        modules = {type(one).__module__ for one in (self.backbone.model, self.backbone.processor)}
        own = sorted(name for name in modules if name.partition(".")[0] not in ("transformers", "__main__"))
        return [f"import {name}" for name in (*(() if self.base is None else ("peft",)), "transformers", *own)]

    def _loading(self) -> list[str]:
        processor = self.backbone.processor
        kind = f"{type(processor).__module__}.{type(processor).__name__}"
        if isinstance(processor, transformers.ProcessorMixin | transformers.PreTrainedTokenizerBase):
            kind = "transformers.AutoProcessor" if hasattr(processor, "tokenizer") else "transformers.AutoTokenizer"
        lines, options = [f"processor = {kind}.from_pretrained(folder)"], "dtype=dtype, device_map=device"
        if self.base is not None and (quantisation := self._quantisation()):
            lines.append(f"quantization = transformers.{quantisation}")
            options += ", quantization_config=quantization"
        place = "folder" if self.base is None else f"base, revision={self.revision!r}" if self.revision else "base"
        lines.append(f"model = transformers.{self.backbone.auto_class}.from_pretrained({place}, {options})")
        if self.base is not None:
            lines.append("# The base's own settings may sample, and need not stop where the tasks' answers do.")
            lines.append("model.generation_config = transformers.GenerationConfig.from_pretrained(folder)")
            lines.append("model = peft.PeftModel.from_pretrained(model, folder, torch_device=device)")
        return lines

    def _quantisation(self) -> str:
        if not self.backbone.is_quantised:
            return "Mxfp4Config(dequantize=True)" if getattr(self.backbone.model, "was_mxfp4", False) else ""
        config = self.backbone.model.config.quantization_config
        twice = ", bnb_4bit_use_double_quant=True" if config.bnb_4bit_use_double_quant else ""
        return (
            "BitsAndBytesConfig(\n"
            f'    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype{twice},\n'
            f"    llm_int8_skip_modules={config.llm_int8_skip_modules!r},\n)"
        )
