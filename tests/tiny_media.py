"""Tiny random models that see or hear, on their real classes and processors, and toy tasks for them."""

import json
from unittest.mock import patch

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image

import tiny
from parsp_mm import Example, Task, registry
from parsp_mm.adapters.audio_marker import MARKER, mark_audio
from parsp_mm.adapters.flm_audio_model import FlmProcessor
from parsp_mm.adapters.joined_speech_model import JoinedProcessor
from parsp_mm.adapters.recent import LEAST_VERSION
from parsp_mm.model.loading import bind
from parsp_mm.model.media_backbone import FOR_DECODER

SPECIAL = [
    *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<video>"),
    *("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"),
    *("<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"),
    *("<|box_start|>", "<|box_end|>", "<|object_ref_start|>", "<|object_ref_end|>"),
]
TEXT = tiny.SHAPE | {"max_position_embeddings": 512}
COLOURS = {"red": (220, 30, 30), "blue": (30, 30, 220), "green": (30, 200, 30)}
SIZES = [(90, 60), (50, 100), (90, 60)]


def template(medium, **others):
    return (
        "{% for m in messages %}<s>{{ m.role }}\n{% for part in m.content %}"
        f"{{{{ part.text if part.type == 'text' else {others}.get(part.type, '{medium}') }}}}"
        "{% endfor %}<end>\n{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
    )


def tokenizer(**named):
    made = tiny.tokenizer()
    made.add_tokens(SPECIAL, special_tokens=True)
    made._set_model_specific_special_tokens(named)
    made.init_kwargs |= named
    return made


ID = dict(zip(SPECIAL, tokenizer().convert_tokens_to_ids(SPECIAL), strict=True))
QWEN_IDS = {
    "image_token_id": ID["<|image_pad|>"],
    "video_token_id": ID["<|video_pad|>"],
    "vision_start_token_id": ID["<|vision_start|>"],
    "vision_end_token_id": ID["<|vision_end|>"],
}
SEEN = {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")}
QWEN_IMAGE = template("", **SEEN)
QWEN_AUDIO = template("<|audio_bos|><|AUDIO|><|audio_eos|>")
HEARD_OR_SEEN = template("<|audio_bos|><|AUDIO|><|audio_eos|>", **SEEN)
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2]}}
SIGLIP = tiny.SIGLIP | {"image_size": 32}
IDEFICS = {"text_config": TEXT | {"model_type": "llama"}, "vision_config": SIGLIP, "scale_factor": 2}
IDEFICS |= {"image_token_id": ID["<image>"], "pad_token_id": 0}
QWEN25_TOWER = tiny.TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 48, "fullatt_block_indexes": [0]}
QWEN3 = QWEN_IDS | {"vision_config": tiny.QWEN_TOWER | {"depth": 2, "deepstack_visual_indexes": [0, 1]}}
LISTENER = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32, "num_mel_bins": 16}
# Two seconds, where the real ones have thirty.
WHISPER = LISTENER | {"max_source_positions": 100, "decoder_layers": 1, "decoder_attention_heads": 2}
WHISPER |= {"decoder_ffn_dim": 8, "vocab_size": 8, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
WHISPER |= {"decoder_start_token_id": 0, "begin_suppress_tokens": None}
THINKER = {
    "text_config": TEXT | MROPE,
    "vision_config": QWEN25_TOWER,
    "audio_config": LISTENER | {"output_dim": 48, "n_window": 20},
    "audio_token_index": ID["<|AUDIO|>"],
    "audio_start_token_id": ID["<|audio_bos|>"],
    "audio_end_token_id": ID["<|audio_eos|>"],
    "vision_start_token_id": ID["<|vision_start|>"],
    "image_token_index": ID["<|image_pad|>"],
    "video_token_index": ID["<|video_pad|>"],
}
LLAMA, QWEN2 = TEXT | {"model_type": "llama"}, TEXT | {"model_type": "qwen2"}
HYBRID = {"max_position_embeddings": 512, "head_dim": 12}
HYBRID |= {"rope_parameters": MROPE["rope_parameters"] | {"partial_rotary_factor": 1.0}}
AROUND = {"start_image_token": "<|box_start|>", "end_image_token": "<|box_end|>", "video_token": "<video>"}
ONE_LAYER = tiny.TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
FLM = {
    "aud_vocab_size": 18,
    "mm_token_info": {"text_wait_token_id": tiny.VOCABULARY - 1, "aud_pad_token_id": 16, "aud_emp_token_id": 17},
    "use_mup": True,
    "mup_scale_factor": 4.0,
    "input_mult": 0.5,
    "output_mult": 3.0,
    "attention_bias": True,
    "disable_att_o_bias": True,
}
CONFIGS = {
    "idefics3": IDEFICS,
    "smolvlm": IDEFICS,
    "llava": {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": tiny.SIGLIP | {"model_type": "clip_vision_model"},
        "image_token_index": ID["<image>"],
        "vision_feature_layer": -1,
    },
    "qwen2_vl": QWEN_IDS
    | {"text_config": TEXT | MROPE, "vision_config": {"depth": 1, "embed_dim": 16, "num_heads": 2, "hidden_size": 48}},
    "qwen2_5_vl": QWEN_IDS | {"text_config": TEXT | MROPE, "vision_config": QWEN25_TOWER},
    "qwen3_vl": QWEN3 | {"text_config": TEXT | MROPE | {"head_dim": 12}},
    "qwen3_vl_moe": QWEN3 | {"text_config": TEXT | MROPE | tiny.EXPERTS | {"head_dim": 12, "mlp_only_layers": [1]}},
    "qwen3_5": QWEN_IDS | {"text_config": tiny.HYBRID | HYBRID, "vision_config": tiny.QWEN_TOWER},
    "qwen3_5_moe": QWEN_IDS | {"text_config": tiny.HYBRID_MOE | HYBRID, "vision_config": tiny.QWEN_TOWER},
    "gemma3": tiny.CONFIGS["gemma3"] | {"image_token_index": ID["<image>"]},
    "paligemma": {
        "text_config": tiny.GEMMA | {"model_type": "gemma2", "max_position_embeddings": 512},
        "vision_config": tiny.SIGLIP | {"model_type": "siglip_vision_model", "vision_use_head": False},
        "image_token_index": ID["<image>"],
        "projection_dim": 48,
        "hidden_size": 48,
    },
    "internvl": {"text_config": QWEN2, "vision_config": SIGLIP, "image_token_id": ID["<image>"], "image_seq_length": 4},
    "llava_onevision": {
        "text_config": QWEN2,
        "vision_config": tiny.SIGLIP | {"model_type": "siglip_vision_model"},
        "image_token_index": ID["<image>"],
        "video_token_index": ID["<video>"],
        "image_grid_pinpoints": [[16, 32], [32, 16]],
    },
    "mistral3": {
        "text_config": TEXT | {"model_type": "mistral"},
        "vision_config": SIGLIP | {"model_type": "pixtral", "head_dim": 8},
        "image_token_index": ID["<image>"],
    },
    "audioflamingo3": {
        "text_config": QWEN2,
        "audio_config": ONE_LAYER | {"num_mel_bins": 16, "max_source_positions": 100},
        "audio_token_id": ID["<|AUDIO|>"],
    },
    "granite_speech": {
        "text_config": tiny.CONFIGS["granite"] | {"model_type": "granite", "max_position_embeddings": 512},
        "encoder_config": {"num_layers": 2, "hidden_dim": 16, "num_heads": 2, "dim_head": 8, "context_size": 20},
        "projector_config": ONE_LAYER | {"model_type": "blip_2_qformer", "encoder_hidden_size": 16},
        "audio_token_index": ID["<|AUDIO|>"],
        "has_lora_adapter": False,
    },
    "qwen2_audio": {
        "text_config": TEXT | {"model_type": "qwen2"},
        "audio_config": LISTENER | {"max_source_positions": 100},
        "audio_token_index": ID["<|AUDIO|>"],
    },
    "qwen2_5_omni_thinker": THINKER,
    "parsp_joined_speech": {
        "text_config": TEXT | {"model_type": "llama"},
        "audio_config": WHISPER | {"model_type": "whisper"},
        "audio_token_id": len(tiny.tokenizer()),
    },
    "FLMAudio": TEXT | FLM,
}
TYPES = {
    "smolvlm-centred": "smolvlm",
    "robobrain-2.0": "qwen2_5_vl",
    "robobrain-2.0-thinking": "qwen2_5_vl",
    "robobrain-2.5": "qwen3_vl",
    "qwen2_5_omni": "qwen2_5_omni_thinker",
}
RECENT = ("granite_speech", "paligemma", "qwen2_5_omni_thinker")


def model(name, **changes):
    family = TYPES.get(name, name)
    if family in RECENT:
        pytest.importorskip("transformers", minversion=LEAST_VERSION)
    adapter = registry.adapters.get(name)
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(CONFIGS[family] | changes)))
    torch.manual_seed(0)
    built = adapter.build(config).eval()
    with torch.no_grad():
        for weight in built.parameters():
            if weight.dim() == 1:
                weight += 0.2 * torch.randn_like(weight)
            # What a tower sees must move the logits, or a lost feature would go unseen.
            elif weight.std() < 0.05:
                weight.normal_(std=0.1)
        built.get_output_embeddings().weight *= 3
    return built


def mel():
    return transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=2)


def mimi():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_filters": 2, "num_hidden_layers": 1, "intermediate_size": 16, "head_dim": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "upsample_groups": 16}
    sizes |= {"codebook_size": 16, "codebook_dim": 8, "vector_quantization_hidden_dimension": 8, "num_quantizers": 8}
    codec = transformers.MimiModel(transformers.MimiConfig(**sizes))
    for name, table in codec.named_buffers():
        if name.endswith("embed_sum"):
            table.normal_(std=0.01)
    return codec


def square(side):
    return {"size": {"height": side, "width": side}}


def paligemma_processor():
    """Without its thousand tokens for places, for which the tiny model has no room."""
    images = transformers.SiglipImageProcessor(**square(16))
    images.image_seq_length = 4
    with patch("transformers.models.paligemma.processing_paligemma.EXTRA_TOKENS", []):
        return transformers.PaliGemmaProcessor(images, tokenizer(image_token="<image>"))


OTHER_PROCESSORS = {
    "gemma3": lambda: transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(**square(16)),
        tokenizer(image_token="<image>", boi_token="<|box_start|>", eoi_token="<|box_end|>"),
        template("<|box_start|>"),
        4,
    ),
    "paligemma": paligemma_processor,
    "internvl": lambda: transformers.InternVLProcessor(
        transformers.GotOcr2ImageProcessor(**square(32), max_patches=2),
        tokenizer(context_image_token="<image>", **AROUND),
        transformers.InternVLVideoProcessor(),
        4,
        template("<image>"),
    ),
    "llava_onevision": lambda: transformers.LlavaOnevisionProcessor(
        transformers.LlavaOnevisionImageProcessor(**square(16), image_grid_pinpoints=[[16, 32], [32, 16]]),
        tokenizer(),
        transformers.LlavaOnevisionVideoProcessor(**square(16)),
        4,
        "full",
        template("<image>", video="<video>"),
    ),
    "mistral3": lambda: transformers.PixtralProcessor(
        transformers.PixtralImageProcessor(size={"longest_edge": 32}, patch_size=8),
        *(tokenizer(), 8, 2, template("<image>"), "<image>", "<|box_start|>", "<|box_end|>"),
    ),
    "audioflamingo3": lambda: transformers.AudioFlamingo3Processor(
        mel(), tokenizer(), template("<|AUDIO|>"), "<|AUDIO|>"
    ),
    "granite_speech": lambda: transformers.GraniteSpeechProcessor(
        transformers.GraniteSpeechFeatureExtractor(), tokenizer(), "<|AUDIO|>", template("<|AUDIO|>")
    ),
}


def processor(name):
    family = TYPES.get(name, name)
    if family in ("idefics3", "smolvlm"):
        sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}, "do_image_splitting": False}
        shared = {"tokenizer": tokenizer(), "image_seq_len": 4, "chat_template": template("<image>")}
        if family == "idefics3":
            return transformers.Idefics3Processor(transformers.Idefics3ImageProcessor(**sizes), **shared)
        videos = transformers.SmolVLMVideoProcessor()
        return transformers.SmolVLMProcessor(
            transformers.SmolVLMImageProcessor(**sizes), video_processor=videos, **shared
        )
    if family == "llava":
        images = transformers.LlavaImageProcessor(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
        return transformers.LlavaProcessor(images, tokenizer(), 8, "default", template("<image>"), "<image>", 1)
    if family in OTHER_PROCESSORS:
        return OTHER_PROCESSORS[family]()
    size = {"shortest_edge": 1024, "longest_edge": 8192}
    images = transformers.Qwen2VLImageProcessor(patch_size=16 if "qwen3" in family else 14, size=size)
    if "vl" in family or "qwen3_5" in family:
        kinds = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL"}
        videos = (transformers.Qwen3VLVideoProcessor if "qwen3" in family else transformers.Qwen2VLVideoProcessor)(
            size=size
        )
        return getattr(transformers, f"{kinds.get(family, 'Qwen3VL')}Processor")(
            images, tokenizer(), videos, QWEN_IMAGE
        )
    if family == "qwen2_audio":
        return transformers.Qwen2AudioProcessor(mel(), tokenizer(), QWEN_AUDIO)
    if family == "qwen2_5_omni_thinker":
        named = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>", "audio_token": "<|AUDIO|>"}
        named |= {"vision_bos_token": "<|vision_start|>", "vision_eos_token": "<|vision_end|>"}
        named |= {"audio_bos_token": "<|audio_bos|>", "audio_eos_token": "<|audio_eos|>"}
        videos = transformers.Qwen2VLVideoProcessor(size=size)
        return transformers.Qwen2_5OmniProcessor(images, videos, mel(), tokenizer(**named), HEARD_OR_SEEN)
    words = tiny.tokenizer()
    if family == "FLMAudio":
        return FlmProcessor(words, transformers.AutoConfig.for_model(family, **CONFIGS[family]), mimi())
    made = JoinedProcessor(mel(), words, mark_audio(words))
    assert words.convert_tokens_to_ids(MARKER) == CONFIGS[family]["audio_token_id"]
    return made


def adapter(name, **changes):
    return bind(name, model(name, **changes), processor(name))


def save(folder, name):
    model(name).save_pretrained(folder)
    processor(name).save_pretrained(folder)
    return folder


def save_whisper(folder):
    torch.manual_seed(0)
    transformers.WhisperModel(transformers.WhisperConfig(**WHISPER, init_std=0.3)).save_pretrained(folder)
    mel().save_pretrained(folder)
    return folder


def pictures(folder):
    folder.mkdir(exist_ok=True)
    for (name, colour), size in zip(COLOURS.items(), SIZES, strict=True):
        picture = Image.new("RGB", size, "white")
        picture.paste(colour, (10, 10, 40, 50))
        picture.save(folder / f"{name}.png")
    return {name: folder / f"{name}.png" for name in COLOURS}


def clips(folder):
    folder.mkdir(exist_ok=True)
    for number, name in enumerate(COLOURS, start=1):
        times = np.arange(2000 + 700 * number) / 8000
        soundfile.write(folder / f"{name}.wav", 0.5 * np.sin(2500 * number * times), 8000)
    return {name: folder / f"{name}.wav" for name in COLOURS}


def encoded_by_ffmpeg(path, codec, frames, rate):
    import av

    with av.open(path, "w") as file:
        stream = file.add_stream(codec, rate)
        if isinstance(frames[0], av.VideoFrame):
            stream.width, stream.height = frames[0].width, frames[0].height
        for frame in [*frames, None]:
            file.mux(stream.encode(frame))
    return path


def video(folder):
    """Two seconds in which red turns into blue."""
    import av

    frames = [av.VideoFrame.from_image(Image.new("RGB", (64, 32), (250 - 15 * at, 0, 15 * at))) for at in range(16)]
    return encoded_by_ffmpeg(folder / "turning.mp4", "mpeg4", frames, 8)


def media_tasks(medium, folder):
    """Two tasks. The second has places if the medium is an image, and one row of text."""
    files = (pictures if medium == "image" else clips)(folder)
    naming = [
        Example(prompt, name, **{medium: path}) for name, path in files.items() for prompt in ("what", "which one")
    ]
    other = [Example("the ship", "big")] + [
        Example(name, image=path, box=(10, 10, 40, 50)) if medium == "image" else Example("how", "cold", audio=path)
        for name, path in files.items()
    ]
    return [Task("naming", naming, naming, "nll"), Task("other", other, other, "nll")]


def eager_attentions(backbone, row):
    """By layer, from transformers' own plain attention, which the model keeps."""
    backbone.model.set_attn_implementation("eager")
    with torch.no_grad(), backbone.batch([row], plain=True) as batch:
        inputs = {key: value for key, value in batch.inputs.items() if key != "use_cache"}
        further = inputs.pop(FOR_DECODER, {})
        return backbone.decoder_module(**inputs, **further, output_attentions=True).attentions
