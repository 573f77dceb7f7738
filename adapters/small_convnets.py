"""The two networks of the gradient-projection papers, which are trained from scratch.

They normalise each picture by itself. The originals use the batch's statistics even when testing, so that an answer
depends on its neighbours, and running statistics would either drift or fit only the first task.
"""

import warnings
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import ImageClassifierOutput

from parsp_mm import ClassifierAdapter, register_adapter
from parsp_mm.model.loading import UNTRAINED


def _norm(channels: int) -> nn.Module:
    return nn.GroupNorm(1, channels, affine=False)


class SmallAlexNetConfig(transformers.PreTrainedConfig):
    model_type = "small-alexnet"
    image_size: int = 32


class ReducedResNetConfig(transformers.PreTrainedConfig):
    model_type = "reduced-resnet18"
    image_size: int = 84


class _Network(transformers.PreTrainedModel):
    main_input_name = "pixel_values"

    def __init__(self, config: Any, layers: dict[str, nn.Module], width: int) -> None:
        super().__init__(config)
        self.body = nn.Sequential(OrderedDict(layers))
        # Until a task brings one, there is no head.
        with warnings.catch_warnings(action="ignore"):
            self.classifier = nn.Linear(width, config.num_labels)
            self.post_init()

    def forward(self, pixel_values: Tensor) -> ImageClassifierOutput:
        return ImageClassifierOutput(logits=self.classifier(self.body(pixel_values)))


class SmallAlexNet(_Network):
    config_class = SmallAlexNetConfig

    def __init__(self, config: SmallAlexNetConfig) -> None:
        layers: dict[str, nn.Module] = {}
        for at, (before, after, size, dropout) in enumerate(((3, 64, 4, 0.2), (64, 128, 3, 0.2), (128, 256, 2, 0.5))):
            layers[f"conv{at + 1}"] = nn.Conv2d(before, after, size, bias=False)
            layers[f"after_conv{at + 1}"] = nn.Sequential(_norm(after), nn.MaxPool2d(2), nn.ReLU(), nn.Dropout(dropout))
        layers["flatten"] = nn.Flatten()
        for at, before in enumerate((1024, 2048)):
            layers[f"fc{at + 1}"] = nn.Linear(before, 2048, bias=False)
            norm = nn.LayerNorm(2048, elementwise_affine=False)
            layers[f"after_fc{at + 1}"] = nn.Sequential(norm, nn.ReLU(), nn.Dropout(0.5))
        super().__init__(config, layers, 2048)


class _Residual(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(before, after, 3, stride, padding=1, bias=False)
        self.conv2 = nn.Conv2d(after, after, 3, padding=1, bias=False)
        self.norm = _norm(after)
        self.shortcut = nn.Conv2d(before, after, 1, stride, bias=False) if before != after else None

    def forward(self, maps: Tensor) -> Tensor:
        added: Tensor = self.norm(self.conv2(self.norm(self.conv1(maps)).relu()))
        kept: Tensor = maps if self.shortcut is None else self.norm(self.shortcut(maps))
        return (kept + added).relu()


class ReducedResNet(_Network):
    config_class = ReducedResNetConfig

    def __init__(self, config: ReducedResNetConfig) -> None:
        layers: dict[str, nn.Module] = {"conv1": nn.Conv2d(3, 20, 3, 2, padding=1, bias=False)}
        layers["after_conv1"] = nn.Sequential(_norm(20), nn.ReLU())
        for at, (before, after) in enumerate(((20, 20), (20, 40), (40, 80), (80, 160))):
            layers[f"layer{at + 1}"] = nn.Sequential(
                _Residual(before, after, after // before), _Residual(after, after, 1)
            )
        layers["pool"] = nn.Sequential(nn.AdaptiveAvgPool2d(3), nn.Flatten())
        super().__init__(config, layers, 160 * 9)


class _Adapter(ClassifierAdapter):
    decoder = "body"
    head = "classifier"

    @classmethod
    def load_processor(cls, name: str, options: Mapping[str, Any]) -> Any:
        if not name.startswith(UNTRAINED):
            return super().load_processor(name, options)
        side = transformers.AutoConfig.for_model(name.removeprefix(UNTRAINED)).image_size
        defaults: dict[str, Any] = {
            "size": {"height": side, "width": side},
            "image_mean": [0.5] * 3,
            "image_std": [0.25] * 3,
        }
        return transformers.ViTImageProcessor(**defaults | dict(options))


@register_adapter(SmallAlexNetConfig.model_type)
class SmallAlexNetAdapter(_Adapter):
    """Three convolutions and two wide linear layers, for 32 x 32 pixels."""


@register_adapter(ReducedResNetConfig.model_type)
class ReducedResNetAdapter(_Adapter):
    """ResNet-18 with 20 to 160 channels, for 84 x 84 pixels."""


for _config, _model in ((SmallAlexNetConfig, SmallAlexNet), (ReducedResNetConfig, ReducedResNet)):
    transformers.AutoConfig.register(_config.model_type, _config, exist_ok=True)
    transformers.AutoModelForImageClassification.register(_config, _model, exist_ok=True)
