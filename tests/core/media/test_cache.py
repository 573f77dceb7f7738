import os

import pytest
import torch
import transformers

import tiny_media
from parsp_mm import Example, ParspError
from parsp_mm.data.media.cache import cached_features, has_features
from parsp_mm.hashing import code_digest
from parsp_mm.model.loading import bind
from parsp_mm.training.checks.layout import answer_logits


@pytest.fixture
def picture(tmp_path, monkeypatch):
    monkeypatch.setenv("PARSP_CACHE", str(tmp_path / "cache"))
    return tiny_media.pictures(tmp_path)["red"]


def logits_and_encoder_runs(adapter, path):
    runs = []
    rows = [adapter.encode(Example(prompt, "a", image=path)) for prompt in ("what", "which")]
    with adapter.model.model.vision_model.register_forward_hook(lambda *_: runs.append(1)):
        adapter.prepare(rows)
        return answer_logits(adapter, rows), len(runs)


def test_an_encoder_runs_once_for_a_content_whatever_its_name_or_the_decoder(picture, capsys):
    first, runs = logits_and_encoder_runs(tiny_media.adapter("idefics3"), picture)
    moved = picture.rename(picture.with_name("other.png"))
    again, later_runs = logits_and_encoder_runs(adapter := tiny_media.adapter("idefics3"), moved)
    assert (runs, later_runs) == (1, 0)
    assert torch.equal(first, again)
    assert "1 cached, 0 to encode" in capsys.readouterr().err
    adapter.blocks[0].output.weight.values.add_(1)
    assert logits_and_encoder_runs(bind("auto", adapter.model, adapter.processor), moved)[1] == 0


@pytest.mark.parametrize("changed", ["content", "encoder", "projector", "preprocessing"])
def test_features_are_never_taken_from_another_picture_encoder_or_preprocessing(picture, changed):
    usual, _ = logits_and_encoder_runs(tiny_media.adapter("idefics3"), picture)
    model, processor = tiny_media.model("idefics3"), tiny_media.processor("idefics3")
    if changed == "content":
        picture.write_bytes(picture.with_name("blue.png").read_bytes())
    elif changed == "preprocessing":
        processor.image_processor.image_mean = [0.1, 0.1, 0.1]
    else:
        next((model.model.vision_model if changed == "encoder" else model.model.connector).parameters()).data *= -1
    found, runs = logits_and_encoder_runs(bind("auto", model, processor), picture)
    assert runs == 1
    assert not torch.allclose(found, usual)


@pytest.mark.parametrize("changed", ["backend", "release"])
def test_features_are_not_taken_from_other_code_with_the_same_settings(picture, changed, monkeypatch):
    logits_and_encoder_runs(tiny_media.adapter("idefics3"), picture)
    model, processor = tiny_media.model("idefics3"), tiny_media.processor("idefics3")
    if changed == "backend":
        settings = processor.to_dict()
        processor.image_processor = transformers.Idefics3ImageProcessorPil.from_dict(settings["image_processor"])
        assert processor.to_dict() == settings
    else:
        monkeypatch.setattr("transformers.__version__", "5.99.0")
    assert logits_and_encoder_runs(bind("auto", model, processor), picture)[1] == 1


@pytest.mark.parametrize("damage", [lambda content: content[:-9], lambda content: content[:-2] + b"\x01\x02"])
def test_a_damaged_entry_is_computed_again(picture, damage, capsys):
    usual, _ = logits_and_encoder_runs(tiny_media.adapter("idefics3"), picture)
    (entry,) = picture.parent.glob("cache/features/*/*")
    entry.write_bytes(damage(entry.read_bytes()))
    assert torch.equal(logits_and_encoder_runs(tiny_media.adapter("idefics3"), picture)[0], usual)
    assert "is damaged" in capsys.readouterr().err


def test_a_cache_that_cannot_be_written_lasts_for_the_run(picture, monkeypatch, capsys):
    monkeypatch.setenv("PARSP_CACHE", str(picture / "below a file"))
    assert logits_and_encoder_runs(tiny_media.adapter("idefics3"), picture)[1] == 1
    assert "lasts only for this run" in capsys.readouterr().err


def test_a_long_prompt_loses_words_and_never_placeholders(picture):
    model, processor = tiny_media.model("qwen2_vl"), tiny_media.processor("qwen2_vl")
    example = Example("the red one " * 50, "big", image=picture, origin="row 3")
    whole, cut = (bind("auto", model, processor, max_tokens=limit).encode(example) for limit in (500, 40))
    assert cut.was_cut and cut.length <= 40
    assert (cut.media[0].places, cut.targets) == (whole.media[0].places, whole.targets)
    with pytest.raises(ParspError, match=r"row 3: .* takes 6 tokens"):
        bind("auto", model, processor, max_tokens=5).encode(example)


def test_a_prompt_may_mark_the_place_of_its_image(picture):
    adapter = tiny_media.adapter("llava")
    assert adapter.encode(Example("<image>\nwhat", "a", image=picture)) == adapter.encode(
        Example("what", "a", image=picture)
    )


def test_the_longest_unused_features_go_at_the_limit_and_a_strangers_file_stays(parsp, tmp_path, monkeypatch):
    monkeypatch.setenv("PARSP_CACHE", str(tmp_path))
    monkeypatch.setenv("PARSP_CACHE_GB", "0.00001")
    (notes := tmp_path / "features/aa/notes.txt").parent.mkdir(parents=True)
    notes.write_text("mine")
    for letter in "abac":
        cached_features(letter, lambda: {"values": torch.zeros(1000)})
        for path in tmp_path.glob("features/*/*"):
            os.utime(path, (path.stat().st_mtime - 60,) * 2)
    assert [has_features(letter) for letter in "abc"] == [True, False, True]
    assert "features: 2 files" in parsp("cache").out
    assert "features: 0 files" in parsp("cache", "--clear").out and notes.exists()


def test_the_command_counts_and_clears_what_a_model_cached(picture, parsp):
    logits_and_encoder_runs(tiny_media.adapter("idefics3"), picture)
    assert "features: 1 file" in parsp("cache").out
    parsp("cache", "--clear")
    assert not list(picture.parent.glob("cache/features/*/*"))


def test_an_adapter_that_only_moved_keeps_its_features():
    def digest_of(place, factor):
        made = {"__name__": "cell"}
        exec(compile(f"class Mine:\n    def scale(self, all): return [{factor} * x for x in all]", place, "exec"), made)
        return code_digest(made["Mine"])

    assert digest_of("here.py", 2) == digest_of("there.py", 2) != digest_of("here.py", 3)
