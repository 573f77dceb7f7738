"""A model that was taught to answer in certain words must go on being asked, and read, in those."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from parsp_mm.console import notice
from parsp_mm.data.media.boxes import BOX_IN_HALVES, DEFAULT_BOX, Centred, Convention, Halves
from parsp_mm.data.media.coverage import CoverageMap
from parsp_mm.errors import require
from parsp_mm.model.backbone import Backbone

FIELDS = ("short_answer", "answer_opening", "answer_closing", "grounding", "affordance")
CONVENTIONS = {kind.__name__: kind for kind in (Convention, Halves, Centred, CoverageMap)}


def wording_of(backbone: Backbone) -> dict[str, Any]:
    declared = {name: getattr(backbone, name) for name in FIELDS if hasattr(backbone.adapter, name)}
    return {
        name: {"kind": type(value).__name__, **asdict(value)} if isinstance(value, Convention) else value
        for name, value in declared.items()
    }


def keep_wording(backbone: Backbone, recorded: Mapping[str, Any]) -> None:
    # The formats that recorded no wording wrote the cells that cover a box.
    grounding = getattr(backbone.adapter, "grounding", None)
    if not recorded and (grounding is DEFAULT_BOX or isinstance(grounding, CoverageMap)):
        vars(backbone.adapter)["grounding"] = BOX_IN_HALVES
    for name, declared in wording_of(backbone).items():
        if (value := recorded.get(name, declared)) == declared:
            continue
        notice(f"The adapter's `{name}` has changed since this run began. The run goes on with the one it recorded.")
        if isinstance(value, dict):
            is_same_kind = value["kind"] == declared["kind"]
            require(is_same_kind or value["kind"] in CONVENTIONS, f"`{name}` must be a {value['kind']}, as it was")
            kind = type(getattr(backbone, name)) if is_same_kind else CONVENTIONS[value["kind"]]
            value = kind(**{key: inner for key, inner in value.items() if key != "kind"})
        vars(backbone.adapter)[name] = value
