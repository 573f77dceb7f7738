from typing import Any

import transformers
from packaging.version import Version

from parsp_mm import Adapter
from parsp_mm.errors import ModelError

LEAST_VERSION = "5.27"


class OnRecentTransformers(Adapter):
    """For a family that older releases lay out otherwise, or whose logits they fail to scale."""

    def __init__(self, model: Any, processor: Any) -> None:
        if Version(transformers.__version__) < Version(LEAST_VERSION):
            raise ModelError(
                f"'{model.config.model_type}' needs transformers {LEAST_VERSION} or later, and this is "
                f"{transformers.__version__}; run `pip install --upgrade transformers`"
            )
        super().__init__(model, processor)
