"""The adapter that a run started from. The run keeps it as an update that comes before everything else."""

from parsp_mm.errors import require
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.blocks import Matrix
from parsp_mm.model.layout import linear_weight
from parsp_mm.model.peft_models import REMEDY, Factors
from parsp_mm.protection.deltas import Delta


def adaptable_matrices(backbone: Backbone) -> list[Matrix]:
    """The blocks' matrices, and the decoder's other linear layers, which no task trains."""
    own = {matrix.key for matrix in backbone.matrices}
    keys = {id(weight.parameter): key for key, weight in backbone.weights.items() if key not in own}
    # A change of a tied head would reach the embeddings too.
    modules = [*backbone.decoder_module.modules(), *[backbone.head_module] * (not backbone.is_tied)]
    linears = [] if backbone.is_quantised else list(filter(linear_weight, modules))
    others = {keys[id(module.weight)]: module for module in linears if id(module.weight) in keys}
    return [*backbone.matrices, *(Matrix(key, key, module, backbone.weights[key]) for key, module in others.items())]


def as_deltas(backbone: Backbone, factors: Factors) -> dict[str, Delta]:
    keys = {matrix.module: matrix.key for matrix in adaptable_matrices(backbone)} if factors else {}
    outside = [name for name, module in backbone.model.named_modules() if module in factors and module not in keys]
    require(not outside, f"the adapter changes {', '.join(outside[:3])}, which a run must leave as it is. {REMEDY}")
    return {keys[module]: Delta(left=left, values=right) for module, (left, right) in factors.items()}
