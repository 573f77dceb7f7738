from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn

from parsp_mm import Adapter, SpeechAdapter, register_adapter
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.media_adapter import Features
from parsp_mm.registry import joiners

from .audio_marker import MARKER, mark_audio
from .joined_speech_model import MODEL_TYPE, JoinedConfig, JoinedModel, JoinedProcessor

LEAST_SPREAD = 0.01
# In words' lengths, so that what training adds does not drown the directions that it has no use for yet.
STARTING_LENGTH = 4.0


@register_adapter(MODEL_TYPE)
class JoinedSpeech(SpeechAdapter):
    """What `parsp join` makes: a Whisper encoder before any supported language model."""

    frozen_encoders: tuple[str, ...] = ("audio_tower", "projector")
    holds_any_decoder = True
    decoder_knows_media = False


class _WithLiveProjector(JoinedSpeech):
    """Caches the encoder's output, and projects it in every batch."""

    frozen_encoders = ("audio_tower",)

    def features_without_decoder(self, inputs: Mapping[str, Any], at: Tensor) -> dict[str, Tensor]:
        return {"frames": self.model.pooled_frames(inputs["input_features"], len(at))}

    def embeddings_from(self, features: dict[str, Tensor]) -> Tensor:
        projected: Tensor = self.model.projector(features["frames"])
        return projected

    @torch.no_grad()
    def start_projector(self, features: Iterable[Features]) -> nn.Module:
        """Returns the part to train. Peaks share a large offset, which training would add to every clip."""
        projector: nn.Sequential = self.model.projector
        norm, linear = projector
        assert isinstance(norm, nn.LayerNorm) and isinstance(linear, nn.Linear)
        if self.model.config.pooling == "stack":
            return projector
        frames = norm(torch.cat([one["frames"][1:] for one in features]).to(linear.weight.device))
        norm.weight.copy_(1 / (frames.std(dim=0, correction=0) + LEAST_SPREAD))
        norm.bias.copy_(-frames.mean(dim=0) * norm.weight)
        # Orthogonal, so that no direction starts out faint.
        length = STARTING_LENGTH * linear.weight.norm()
        nn.init.orthogonal_(linear.weight).mul_(length / min(linear.weight.shape) ** 0.5)
        return linear


@joiners.register("whisper")
def join_whisper(
    encoder: str, language: Backbone, frames_per_token: int, pooling: str
) -> tuple[Adapter, Callable[[Iterable[Features]], nn.Module]]:
    whisper = transformers.WhisperModel.from_pretrained(encoder, dtype=language.dtype, use_safetensors=True)
    tokenizer, text = language.prompter.tokenizer, language.model
    extractor = transformers.AutoFeatureExtractor.from_pretrained(encoder)
    processor = JoinedProcessor(extractor, tokenizer, mark_audio(tokenizer), frames_per_token, pooling)
    config = JoinedConfig(
        text_config=text.config,
        audio_config=whisper.config,
        audio_token_id=tokenizer.convert_tokens_to_ids(MARKER),
        frames_per_token=frames_per_token,
        pooling=pooling,
        tie_word_embeddings=language.is_tied,
    )
    with init_empty_weights():
        model: Any = JoinedModel(config)
    model.audio_tower, model.language_model = whisper.encoder, text
    model.config.text_config, model.generation_config = text.config, text.generation_config
    norm, linear = model.projector.to_empty(device="cpu")
    norm.reset_parameters()
    # A clip starts out as large as a word does.
    typical = text.get_input_embeddings()(torch.arange(min(1000, len(tokenizer) - 1), device=language.device))
    nn.init.normal_(linear.weight, std=float(typical.detach().float().std()) / linear.in_features**0.5)
    nn.init.zeros_(linear.bias)
    model.to(language.device).eval()
    joined = _WithLiveProjector(model, processor)
    return joined, joined.start_projector
