"""After training, cut the matching heads' change down to what matching needs.

They learn so fast that their queries and keys change at every token, and old answers then attend elsewhere. Matching
needs the queries of a picture's tokens, and the keys of a phrase's.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from parsp_mm.console import notice, progress
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.tracing import Trace
from parsp_mm.protection.layers import NullSpaceLayer, project_off
from parsp_mm.protection.updates import ConstrainedUpdate, Update

from .taught_heads import matching_heads, matching_rows

# For queries and for keys: the energy that all directions share. One that holds just its part keeps half its change.
RIDGES = (0.07, 1.6)


@torch.no_grad()
def trim_matching(backbone: Backbone, update: Update, rows: Sequence[Encoded]) -> None:
    """A ridge regression of the change's effect on those tokens of these rows. It stays in the null space."""
    layers = {
        layer.key: layer
        for layer in (update.layers if isinstance(update, ConstrainedUpdate) else ())
        if isinstance(layer, NullSpaceLayer) and layer.gains is not None and layer.basis is not None
    }
    if not (layers and rows):
        return
    notice("  The matching heads' change is trimmed, to spare old answers.")
    # A map is half of its row, and comes after all that is read here.
    prompts = [row.up_to(1) for row in rows]
    for block, heads in matching_heads(backbone).items():
        moments = _moments(backbone, block.feeds[0].matrix.module, prompts)
        for (matrix, own), moment, ridge in zip(matching_rows(block, heads), moments, RIDGES, strict=True):
            if layer := layers.get(matrix.key):
                moment = (
                    project_off(project_off(moment.to(layer.free.device), layer.basis).T, layer.basis).cpu().double()
                )
                ridged = moment + ridge / len(moment) * torch.eye(len(moment))
                is_own = torch.isin(layer.index, own.to(layer.index.device))
                layer.free[is_own] = layer.free[is_own] @ torch.linalg.solve(ridged, moment).float().to(
                    layer.free.device
                )


def _moments(backbone: Backbone, module: nn.Module, rows: Sequence[Encoded]) -> list[Tensor]:
    """Of the module's inputs at unit length: the mean over pictures' tokens, and a row's sum over the text before.

    A mean over that text would let a long instruction drown the phrase.
    """
    moments: list[Tensor] = [torch.zeros(()), torch.zeros(())]
    for group in progress(backbone.passes(rows), "trimming"):
        spans = [rows[index].media[0] for index in group]
        with backbone.batch([rows[index] for index in group]) as batch:
            pictures = batch.locate([list(span.places) for span in spans])
            phrases = batch.locate([list(range(span.start)) for span in spans])
            found = Trace(len(pictures) + len(phrases))
            found.record(backbone, batch, torch.cat([pictures, phrases]), [module])
        parts = normalize(found.inputs[module], dim=1).split([len(pictures), len(phrases)])
        moments = [moment + part.T @ part for moment, part in zip(moments, parts, strict=True)]
    return [moments[0] / moments[0].trace(), moments[1] / len(rows)]
