"""Every registered adapter that sees or hears, on its real transformers class and processor."""

import pytest
import torch

import tiny
import tiny_media
from parsp_mm import Example, Learner, ParspError, VisionAdapter, check_adapter, registry
from parsp_mm.adapters.qwen_vl import Qwen3Vl, Qwen25Vl
from parsp_mm.model.batches import Encoded
from parsp_mm.model.decoding import answer
from parsp_mm.model.loading import bind
from parsp_mm.model.media_adapter import MediaAdapter
from parsp_mm.store.audit import audit_run
from parsp_mm.training.checks.check import QUICK, THOROUGH, check_before_training
from parsp_mm.training.checks.layout import answer_logits

ADAPTERS = {name: adapter for name, adapter in registry.adapters.entries().items() if issubclass(adapter, MediaAdapter)}
# The whole Omni checkpoint has a test of its own.
NAMES = [name for name in ADAPTERS if name != "qwen2_5_omni"]
METHOD = {"sparsity": 0.1, "rank": 8, "lr": 1e-2}


@pytest.mark.parametrize("name", NAMES)
def test_the_whole_check_passes_with_media(name):
    claims = check_adapter(tiny_media.model(name), tiny_media.processor(name), adapter=name)
    assert claims == [*QUICK, f"cached {ADAPTERS[name].parts[0].kind} features give the model's own logits", *THOROUGH]


@pytest.mark.parametrize("name", NAMES)
def test_two_tasks_are_learned_with_the_towers_untouched(name, tmp_path, no_figures):
    folder = tiny_media.save(tmp_path / "model", name)
    learner = Learner.from_pretrained(folder, adapter=name, method=METHOD, training={"epochs": 4})
    towers = torch.nn.ModuleList(map(learner.model.get_submodule, ADAPTERS[name].frozen_encoders))
    before = tiny.weights(towers)
    learner.protect(tiny.task("sizes", 4, metric="nll"))
    for task in tiny_media.media_tasks(ADAPTERS[name].parts[0].kind, tmp_path / "media"):
        assert learner.evaluate(task) > learner.learn(task)[task.name] + 0.2
    learner.save(tmp_path / "run")
    assert tiny.same_weights(before, tiny.weights(towers))
    assert audit_run(tmp_path / "run").failures == []


def own_greedy(adapter, example, steps):
    """By the processor and the model alone: the encoder runs again for every token."""
    inputs, logits = adapter.own_inputs(example), []
    for _ in range(steps):
        with torch.no_grad():
            logits.append(adapter.model(**inputs, use_cache=False).logits[0, -1])
        longer = {"input_ids": logits[-1].argmax().view(1, 1), "attention_mask": torch.ones(1, 1, dtype=torch.long)}
        longer["mm_token_type_ids"] = torch.zeros(1, 1, dtype=torch.long)
        longer |= {key: inputs[key][:, -1:] for key in ("listen_ids", "speak_ids") if key in inputs}
        inputs |= {key: torch.cat([inputs[key], last], dim=1) for key, last in longer.items() if key in inputs}
    return torch.stack(logits)


@pytest.mark.parametrize("name", [name for name in NAMES if "robobrain" not in name])
def test_cached_batches_equal_the_uncached_model_row_by_row(name, tmp_path):
    adapter = tiny_media.adapter(name)
    check_before_training(adapter)
    assert adapter.shares_prefixes
    examples = tiny_media.media_tasks(adapter.parts[0].kind, tmp_path)[0].rows("train")[:5]
    expected = [own_greedy(adapter, example, 3) for example in examples]
    assert not torch.allclose(expected[0], expected[4], atol=0.01), "the medium must matter"
    tokens = [tuple(logits.argmax(dim=1).tolist()) for logits in expected]
    asked = map(adapter.encode, examples)
    rows = [Encoded.of(row.prompt, own, media=row.media) for row, own in zip(asked, tokens, strict=True)]
    text = adapter.encode(Example("the ship", "big"))
    for plain in (True, False):
        found = answer_logits(adapter, [*rows, text], plain=plain)[:15]
        torch.testing.assert_close(found, torch.cat(expected), atol=2e-4, rtol=1e-4)
    for adapter.shares_prefixes in (True, False):
        assert answer(adapter, list(map(adapter.encode, examples)), 3) == [
            adapter.prompter.decode(list(one)) for one in tokens
        ]


def test_split_images_are_served_too(tmp_path):
    processor = tiny_media.processor("idefics3")
    processor.image_processor.do_image_splitting = True
    adapter = bind("auto", tiny_media.model("idefics3"), processor)
    example = Example("what", "red", image=tiny_media.pictures(tmp_path)["red"])
    assert len(adapter.encode(example).media[0].places) == 5 * 4
    torch.testing.assert_close(answer_logits(adapter, [adapter.encode(example)])[:1], own_greedy(adapter, example, 1))


class WithoutDeepstack(Qwen3Vl):
    def decoder_arguments(self, features, is_medium):
        return {}


class WithFlatPositions(Qwen25Vl):
    def features_from(self, given, at):
        return {"embeddings": given["inputs_embeds"][0, at]}


class WithoutEncoders(VisionAdapter):
    pass


@pytest.mark.parametrize(
    ("name", "wrong", "field"),
    [
        ("qwen3_vl", WithoutDeepstack, "decoder_arguments"),
        ("qwen2_5_vl", WithFlatPositions, "features_from"),
        ("llava", WithoutEncoders, "frozen_encoders"),
    ],
)
def test_an_adapter_that_loses_part_of_an_image_is_caught_before_training(name, wrong, field):
    with pytest.raises(ParspError, match=field):
        Learner(tiny_media.model(name), tiny_media.processor(name), adapter=wrong)


@pytest.mark.parametrize("name", ["llava", "parsp_joined_speech"])
def test_the_layout_follows_the_decoder_inside(name):
    inner = tiny.GEMMA | {"model_type": "gemma2", "max_position_embeddings": 512}
    assert len(check_adapter(tiny_media.model(name, text_config=inner), tiny_media.processor(name))) == 9


@pytest.mark.parametrize("name", ["idefics3", "FLMAudio"])
def test_full_fine_tuning_leaves_the_cached_features_valid(name, tmp_path):
    learner = Learner(tiny_media.model(name), tiny_media.processor(name), method={"name": "full", "lr": 1e-2})
    task = tiny_media.media_tasks(ADAPTERS[name].parts[0].kind, tmp_path)[0]
    learner.learn(task)
    adapter, example = bind(name, learner.model, learner.processor), task.rows("train")[0]
    found = answer_logits(adapter, [adapter.encode(example)])[:1]
    torch.testing.assert_close(found, own_greedy(adapter, example, 1), atol=2e-4, rtol=1e-4)
