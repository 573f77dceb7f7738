"""Activation checkpointing, which older releases of transformers call gradient checkpointing."""

from transformers import PreTrainedModel

NAME = "activation" if hasattr(PreTrainedModel, "is_activation_checkpointing") else "gradient"


def is_checkpointing(model: PreTrainedModel) -> bool:
    return bool(getattr(model, f"is_{NAME}_checkpointing"))


def set_checkpointing(model: PreTrainedModel, *, on: bool) -> None:
    getattr(model, f"{NAME}_checkpointing_{'enable' if on else 'disable'}")()
