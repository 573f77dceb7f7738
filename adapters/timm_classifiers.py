"""timm's classifiers, through transformers' wrapper."""

from typing import Any

from parsp_mm import ClassifierAdapter, register_adapter


@register_adapter("timm_wrapper")
class Timm(ClassifierAdapter):
    """Any timm classifier with a linear head. A plain ViT offers its MLP neurons and heads too."""

    decoder = "timm_model"
    layers = "blocks"
    attn_in = ("attn.qkv",)
    attn_out = "attn.proj"
    mlp_norm = "norm2"
    mlp_in = ("mlp.fc1",)
    mlp_out = "mlp.fc2"
    saves_processor = False  # The config holds the preprocessing.

    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__(model, processor)
        self._network = model.timm_model
        head = self._network.get_classifier()
        self.head = next((path for path, module in model.named_modules() if module is head), None)

    def checkpoint_options(self) -> dict[str, Any]:
        """timm's own names, which both libraries load."""
        # Left over from loading, they would be saved in place of the current names.
        for stale in ("label_names", "num_classes"):
            vars(self.model.config).pop(stale, None)
        return {"state_dict": self._network.state_dict(), "save_original_format": False}

    @property
    def has_units(self) -> bool:
        from timm.models.vision_transformer import Block, VisionTransformer

        network = self._network
        return (
            type(network) is VisionTransformer
            and network.global_pool == "token"
            # A layer scale or a further norm would stand between a unit and the lens.
            and all(type(one) is Block and not list(one.ls1.parameters()) for one in network.blocks)
            and not list(network.fc_norm.parameters())
        )

    @property
    def positions(self) -> int:
        network = self._network
        return int(network.patch_embed.num_patches + network.num_prefix_tokens) if self.has_units else 1

    @property
    def heads(self) -> int:
        return int(self._network.blocks[0].attn.num_heads)
