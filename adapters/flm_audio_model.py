"""FLM-Audio's text path on transformers' own Llama, under the checkpoint's parameter names.

Its bundled code needs transformers 4, so none of it is run. The speech head is left out: text logits do not pass it.
"""

import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn

from parsp_mm.model.fingerprints import fingerprint

from .audio_marker import MARKER, mark_audio

MODEL_TYPE = "FLMAudio"
CODEC = "kyutai/mimi"
CODEC_FOLDER = "codec"


class FlmConfig(transformers.LlamaConfig):
    model_type = MODEL_TYPE

    aud_vocab_size: int = 2048
    aud_channel: int = 8
    mm_token_info: dict[str, int] | None = None
    disable_att_o_bias: bool = False
    use_mup: bool = False
    mup_scale_factor: float = 1.0
    input_mult: float = 1.0
    output_mult: float = 1.0

    def __post_init__(self, **others: Any) -> None:
        # Positions have one axis, whatever the stored type says; and an export must not point at code that it lacks.
        for rope in (others.get("rope_scaling"), self.rope_parameters):
            if rope and "mrope" in (rope.get("type"), rope.get("rope_type")):
                rope.update(type="default", rope_type="default")  # type: ignore[call-arg]
        others.pop("auto_map", None)
        super().__post_init__(**others)

    @property
    def logit_scale(self) -> float:
        return self.output_mult / self.mup_scale_factor if self.use_mup else 1.0


class SummedEmbedding(nn.Module):
    """A step is the sum of its word, of what is heard and of what is spoken."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.text_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.aud_listen_embeddings, self.aud_speak_embeddings = (
            nn.ModuleList(nn.Embedding(config.aud_vocab_size, config.hidden_size) for _ in range(config.aud_channel))
            for _ in range(2)
        )

    @property
    def weight(self) -> Tensor:
        return self.text_embeddings.weight

    def forward(self, words: Tensor, listen_ids: Tensor | None = None, speak_ids: Tensor | None = None) -> Tensor:
        total: Tensor = self.text_embeddings(words)
        padding = words.new_full((self.config.aud_channel,), self.config.mm_token_info["aud_pad_token_id"])
        for tables, codes in ((self.aud_listen_embeddings, listen_ids), (self.aud_speak_embeddings, speak_ids)):
            for table, channel in zip(tables, (padding if codes is None else codes).unbind(-1), strict=True):
                total = total + table(channel)
        return total * self.config.input_mult if self.config.use_mup else total


class FlmModel(transformers.LlamaForCausalLM):
    config_class = FlmConfig
    _keys_to_ignore_on_load_unexpected: ClassVar[Any] = [r"^aud_output_layers\."]  # type: ignore[misc]
    _tied_weights_keys: ClassVar[Any] = {"lm_head.weight": "model.embed_tokens.text_embeddings.weight"}  # type: ignore[misc]

    def post_init(self) -> None:
        decoder: Any = self.model
        if not isinstance(decoder.embed_tokens, SummedEmbedding):
            decoder.embed_tokens = SummedEmbedding(self.config)
            for layer in decoder.layers if self.config.disable_att_o_bias else ():
                layer.self_attn.o_proj.bias = None
        super().post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        listen_ids: Tensor | None = None,
        speak_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        **others: Any,
    ) -> Any:
        if input_ids is not None:
            inputs_embeds = self.get_input_embeddings()(input_ids, listen_ids, speak_ids)
        others |= {"attention_mask": attention_mask, "position_ids": position_ids, "inputs_embeds": inputs_embeds}
        output = super().forward(**others)
        output.logits = output.logits * self.config.logit_scale
        if labels is not None:
            count = others.get("num_items_in_batch")
            loss = self.loss_function(output.logits, labels, self.config.vocab_size, num_items_in_batch=count)
            return type(output)(loss=loss, **output)
        return output


class FlmProcessor:
    """Lays a clip on the time axis as Mimi's codes, with the wait token as its words."""

    audio_token = MARKER

    def __init__(self, tokenizer: Any, config: Any, codec: Any) -> None:
        self.tokenizer = tokenizer
        self.chat_template = mark_audio(tokenizer)
        self.codec = codec.eval()
        self._config = config

    @classmethod
    def from_pretrained(cls, name: str, options: Mapping[str, Any] | None = None) -> "FlmProcessor":
        options = dict(options or {})
        saved = Path(name) / CODEC_FOLDER
        codec = options.pop("codec", saved if saved.is_dir() else CODEC)
        return cls(
            transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options),
            FlmConfig.from_pretrained(name),
            transformers.MimiModel.from_pretrained(codec, dtype=torch.float32, use_safetensors=True),
        )

    def save_pretrained(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)
        self.codec.save_pretrained(Path(folder) / CODEC_FOLDER)

    def apply_chat_template(self, messages: Any, **options: Any) -> Any:
        """For text. A clip goes through a call."""
        return self.tokenizer.apply_chat_template(messages, chat_template=self.chat_template, **options)

    def decode(self, tokens: Any, **options: Any) -> Any:
        return self.tokenizer.decode(tokens, **options)

    def to_dict(self) -> dict[str, Any]:
        return {"codec": self._codec_fingerprint, "rate": self.codec.config.sampling_rate}

    def steps(self, samples: int) -> int:
        """One more than the clip has frames, for the channels that lag."""
        return math.ceil(samples / int(self.codec.config.frame_size)) + 1

    @torch.no_grad()
    def __call__(self, text: list[str], audio: list[Any], add_special_tokens: bool, **_: Any) -> dict[str, Tensor]:
        special, channels = self._config.mm_token_info, self._config.aud_channel
        words = self.tokenizer(text[0], add_special_tokens=add_special_tokens)["input_ids"]
        start, steps = words.index(self.tokenizer.convert_tokens_to_ids(MARKER)), self.steps(len(audio[0]))
        words[start : start + 1] = [special["text_wait_token_id"]] * steps
        codes = self.codec.encode(torch.as_tensor(audio[0])[None, None], num_quantizers=channels).audio_codes[0].T
        listen, speak = torch.full((2, 1, len(words), channels), special["aud_pad_token_id"])
        # As in streaming, every codebook but the first runs one frame behind.
        listen[0, start : start + steps - 1, 0] = codes[:, 0]
        listen[0, start + 1 : start + steps, 1:] = codes[:, 1:]
        return {"input_ids": torch.tensor([words]), "listen_ids": listen, "speak_ids": speak}

    @cached_property
    def _codec_fingerprint(self) -> str:
        return fingerprint(self.codec)


transformers.AutoConfig.register(MODEL_TYPE, FlmConfig, exist_ok=True)
transformers.AutoModelForMultimodalLM.register(FlmConfig, FlmModel, exist_ok=True)
