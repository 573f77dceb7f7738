import numpy as np
import pytest
import soundfile

import tiny_media
from parsp_mm import Example, Lesson, ParspError, Task
from parsp_mm.data.media.sounds import load_sound, sample_count
from parsp_mm.methods.parsp import Parsp


def tone(rate, seconds=1.0):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels"),
    [
        ("a.wav", "PCM_16", 16000, 1),
        ("a.wav", "ULAW", 8000, 1),
        ("a.wav", "FLOAT", 48000, 6),
        ("a.flac", "PCM_24", 44100, 2),
        ("a.ogg", "VORBIS", 22050, 2),
        ("a.mp3", "MPEG_LAYER_III", 44100, 1),
    ],
)
def test_every_format_rate_and_channel_count_gives_the_same_tone(tmp_path, name, subtype, rate, channels):
    soundfile.write(tmp_path / name, np.tile(tone(rate)[:, None], channels), rate, subtype)
    samples = load_sound(tmp_path / name, 16000)
    assert len(samples) == sample_count(tmp_path / name, 16000) == 16000
    np.testing.assert_allclose(samples[1000:-1000], tone(16000)[1000:-1000], atol=0.03)


@pytest.mark.parametrize("name", ["cut.wav", "cut.flac", "cut.ogg", "cut.mp3"])
def test_a_truncated_clip_is_never_used_in_silence(tmp_path, name):
    path = tmp_path / name
    soundfile.write(path, np.random.default_rng(0).uniform(-0.5, 0.5, 64000), 16000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(ParspError, match=f"row 1: .*{name} is (truncated|damaged)"):
        Task("t", [Example("", "a", audio=path)]).digests()


def test_a_clip_that_was_streamed_without_its_length_is_whole(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", tone(16000), 16000)
    content = path.read_bytes()
    at = content.index(b"data") + 4
    path.write_bytes(content[:at] + b"\xff" * 4 + content[at + 4 :])
    assert sample_count(path, 16000) == 16000


def test_an_empty_or_corrupt_clip_is_named_with_its_row(tmp_path):
    (tmp_path / "nothing.wav").touch()
    (tmp_path / "words.wav").write_text("no sound here")
    soundfile.write(tmp_path / "header.wav", np.zeros(0), 16000)
    soundfile.write(tmp_path / "nan.wav", np.full(8000, np.nan), 16000, "FLOAT")
    soundfile.write(tmp_path / "long.wav", np.zeros(601 * 100), 100)
    causes = {"nothing": "empty", "words": "damaged", "header": "empty", "nan": "damaged", "long": "longer than 600 s"}
    for name, cause in causes.items():
        with pytest.raises(ParspError, match=f"row 1: .*{name}.wav is {cause}"):
            Task("t", [Example("", "a", audio=tmp_path / f"{name}.wav")]).digests()


@pytest.mark.parametrize("name", ["qwen2_audio", "qwen2_5_omni_thinker", "parsp_joined_speech"])
def test_a_clip_longer_than_the_model_hears_is_refused_not_cut(tmp_path, name):
    soundfile.write(tmp_path / "a.wav", tone(8000, 2.5), 8000)
    with pytest.raises(ParspError, match=r"line 7: .*lasts 2.5 s, and this model hears at most 2 s"):
        tiny_media.adapter(name).encode(Example("", "a", audio=tmp_path / "a.wav", origin="line 7"))


def test_long_clips_are_left_out_only_on_request_and_counted(tmp_path, capsys):
    rows = [Example("", name, audio=path) for name, path in tiny_media.clips(tmp_path).items()]
    assert [row.answer for row in Task("t", rows, max_seconds=0.45).rows("train")] == ["red", "blue"]
    assert "1 of 3 clips last over 0.45 s" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "keys", "settled"),
    [
        ("parsp_joined_speech", {}, "lowest"),
        ("parsp_joined_speech", {"media_layers": "attributed"}, "attributed"),
        ("parsp_joined_speech", {"depth_cost": 1.0}, "attributed"),
        ("qwen2_audio", {}, "attributed"),
    ],
)
def test_only_a_decoder_that_never_heard_learns_in_its_lowest_layers(name, keys, settled):
    assert Parsp(projection="hard", **keys).settled(tiny_media.adapter(name)).media_layers == settled


def test_rows_with_clips_take_the_lowest_layers_and_text_those_that_attribution_finds(tmp_path):
    deep = tiny_media.TEXT | {"model_type": "llama", "num_hidden_layers": 10}
    backbone = tiny_media.adapter("parsp_joined_speech", text_config=deep)

    def region(media_layers, rows):
        method = Parsp(projection="hard", media_layers=media_layers).settled(backbone)
        return method.begin(Lesson(adapter=backbone, rows=list(map(backbone.encode, rows)), seed=0)).region

    heard = [Example("what", word, audio=path) for word, path in tiny_media.clips(tmp_path).items()]
    written = [Example("the ship", "big"), Example("red", "warm")]
    assert {key.split(".")[0] for key in region("lowest", heard)} == {"0", "1"}
    assert region("lowest", heard) != region("attributed", heard)
    assert region("lowest", written) == region("attributed", written)
