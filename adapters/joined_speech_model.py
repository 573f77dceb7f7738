"""A Whisper encoder, a projector and any language model, as one transformers model."""

import math
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import gelu
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from .audio_marker import MARKER

MODEL_TYPE = "parsp_joined_speech"
# Whisper pads every clip to 30 s. Adding only a little silence spares the encoder most of those frames.
SILENCE_SECONDS = 1.0
DEFAULT_PARTS = {"text_config": "llama", "audio_config": "whisper"}


class JoinedConfig(transformers.PreTrainedConfig):
    model_type = MODEL_TYPE
    sub_configs: ClassVar[dict[str, Any]] = dict.fromkeys(DEFAULT_PARTS, transformers.AutoConfig)

    text_config: Any = None
    audio_config: Any = None
    audio_token_id: int = 0
    frames_per_token: int = 4
    pooling: str = "stack"
    tie_word_embeddings: bool = False

    def __post_init__(self, **kwargs: Any) -> None:
        for key, family in DEFAULT_PARTS.items():
            if not isinstance(part := getattr(self, key), transformers.PreTrainedConfig):
                setattr(self, key, transformers.AutoConfig.for_model(**{"model_type": family, **(part or {})}))
        super().__post_init__(**kwargs)


class JoinedModel(transformers.PreTrainedModel, transformers.GenerationMixin):
    config_class = JoinedConfig
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _supports_attention_backend = True

    def __init__(self, config: JoinedConfig) -> None:
        super().__init__(config)
        self.audio_tower: Any = WhisperEncoder(config.audio_config)
        width = config.audio_config.d_model * (config.frames_per_token if config.pooling == "stack" else 1)
        self.projector = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, config.text_config.hidden_size))
        self.language_model: Any = transformers.AutoModelForCausalLM.from_config(config.text_config)
        self.post_init()

    def get_input_embeddings(self) -> Any:
        return self.language_model.get_input_embeddings()

    def get_output_embeddings(self) -> Any:
        return self.language_model.get_output_embeddings()

    def get_decoder(self) -> Any:
        return self.language_model.get_decoder()

    def pooled_frames(self, input_features: Tensor, tokens: int) -> Tensor:
        """[tokens, width] for one clip. The encoder's own forward pass insists on 30 s."""
        tower = self.audio_tower
        states = gelu(tower.conv2(gelu(tower.conv1(input_features)))).transpose(1, 2)
        states = states + tower.embed_positions.weight[: states.shape[1]]
        for layer in tower.layers:
            states = layer(states, None)
        frames: Tensor = tower.layer_norm(states)[0]
        if self.config.pooling == "peak":
            # A constant token leads. It learns to prompt the answer's form, which would otherwise drown the sound's.
            peaks = [part.amax(dim=0) - part.mean(dim=0) for part in frames.tensor_split(tokens - 1)]
            return torch.stack([torch.zeros_like(peaks[0]), *peaks])
        return frames[: tokens * self.config.frames_per_token].reshape(tokens, -1)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        input_features: Tensor | None = None,
        **others: Any,
    ) -> Any:
        if input_ids is not None:
            is_audio = input_ids == self.config.audio_token_id
            embedded = self.get_input_embeddings()(input_ids.masked_fill(is_audio, 0))
            if input_features is not None and is_audio.any():
                heard = self.projector(self.pooled_frames(input_features, int(is_audio.sum())))
                embedded = embedded.masked_scatter(is_audio[..., None], heard)
            inputs_embeds = embedded
        return self.language_model(
            inputs_embeds=inputs_embeds, attention_mask=attention_mask, position_ids=position_ids, **others
        )


class JoinedProcessor(transformers.ProcessorMixin):
    """For one row at a time."""

    audio_token = MARKER
    feature_extractor: Any
    tokenizer: Any

    def __init__(
        self,
        feature_extractor: Any,
        tokenizer: Any,
        chat_template: str | None = None,
        frames_per_token: int = 4,
        pooling: str = "stack",
    ) -> None:
        self.pooling = pooling
        self.frames_per_token = frames_per_token
        super().__init__(feature_extractor, tokenizer, chat_template=chat_template)

    def __call__(self, text: Any, audio: Any = None, sampling_rate: int | None = None, **options: Any) -> Any:
        if audio is None:
            return self.tokenizer(text, **options)
        (prompt,), (samples,) = [text] if isinstance(text, str) else text, audio if isinstance(audio, list) else [audio]
        extractor = self.feature_extractor
        per_token = 2 * extractor.hop_length * self.frames_per_token
        window = min(len(samples) + round(SILENCE_SECONDS * extractor.sampling_rate), extractor.n_samples)
        tokens = min(math.ceil(len(samples) / per_token), max(1, window // per_token)) + (self.pooling == "peak")
        mel = extractor(samples, sampling_rate=sampling_rate, max_length=window, return_tensors="pt")
        inputs = self.tokenizer([prompt.replace(MARKER, MARKER * tokens)], **options | {"return_tensors": "pt"})
        return transformers.BatchFeature({**inputs, "input_features": torch.as_tensor(mel["input_features"])})


transformers.AutoConfig.register(MODEL_TYPE, JoinedConfig, exist_ok=True)
transformers.AutoModelForMultimodalLM.register(JoinedConfig, JoinedModel, exist_ok=True)
transformers.AutoProcessor.register(JoinedConfig, JoinedProcessor, exist_ok=True)
