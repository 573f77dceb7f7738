"""Every registered adapter that sees or hears, on its real transformers class and processor."""

import json
from itertools import takewhile

import pytest
import torch
import transformers

import tiny
import tiny_media
from parsp_mm import Example, Learner, ParspError, VisionAdapter, check_adapter, registry
from parsp_mm.adapters.llava import Llava
from parsp_mm.adapters.qwen_audio import Qwen2Audio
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
NAMES = [name for name in ADAPTERS if name != "qwen2_5_omni" and not name.endswith("-centred")]
HARD = {"projection": "hard", "sparsity": 0.1, "rank": 8, "lr": 1e-2}


@pytest.fixture(autouse=True)
def without_tokens_for_places(monkeypatch):
    monkeypatch.setattr("transformers.models.paligemma.processing_paligemma.EXTRA_TOKENS", [])


@pytest.mark.parametrize("name", NAMES)
def test_the_whole_check_passes_with_media(name):
    claims = check_adapter(tiny_media.model(name), tiny_media.processor(name), adapter=name)
    kinds = " and ".join(part.kind for part in ADAPTERS[name].parts if part.kind != "video")
    assert claims == [*QUICK, f"cached {kinds} features give the model's own logits", *THOROUGH]


@pytest.mark.parametrize(
    ("name", "is_hard"),
    [(name, False) for name in NAMES]
    + [
        (name, True) for name in ("idefics3", "qwen3_vl", "paligemma", "FLMAudio", "qwen2_audio", "parsp_joined_speech")
    ],
)
def test_two_tasks_are_learned_with_the_towers_untouched(name, is_hard, tmp_path, no_figures):
    folder = tiny_media.save(tmp_path / "model", name)
    method, epochs = (HARD, 4) if is_hard else (tiny.METHOD, 12)
    learner = Learner.from_pretrained(folder, adapter=name, method=method, training={"epochs": epochs})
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
        longer["token_type_ids"] = longer["mm_token_type_ids"] = torch.tensor([[int(not adapter.prompts_are_causal)]])
        inputs.pop("labels", None)
        longer |= {key: inputs[key][:, -1:] for key in ("listen_ids", "speak_ids") if key in inputs}
        inputs |= {key: torch.cat([inputs[key], last], dim=1) for key, last in longer.items() if key in inputs}
    return torch.stack(logits)


@pytest.mark.parametrize("name", [name for name in NAMES if "robobrain" not in name])
def test_cached_batches_equal_the_uncached_model_row_by_row(name, tmp_path):
    adapter = tiny_media.adapter(name)
    check_before_training(adapter)
    assert adapter.shares_prefixes != name.startswith(("qwen3_5", "paligemma"))
    ways = {adapter.shares_prefixes, False}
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
    for adapter.shares_prefixes in ways:
        assert answer(adapter, list(map(adapter.encode, examples)), 3) == [
            adapter.prompter.decode(list(takewhile(lambda token: token not in adapter.prompter.stop_tokens, one)))
            for one in tokens
        ]


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        *((name, "image image") for name in ("idefics3", "gemma3", "internvl", "mistral3", "qwen2_5_vl", "qwen3_5")),
        *((name, "video") for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_5", "llava_onevision")),
        ("paligemma", "image image"),
        ("qwen3_vl", "video image"),
        ("qwen2_audio", "audio audio"),
        ("qwen2_5_omni_thinker", "image audio"),
        ("qwen2_5_omni_thinker", "audio video"),
    ],
)
def test_any_media_in_a_row_give_the_models_own_logits(name, kinds, tmp_path):
    at_hand = {"image": tiny_media.pictures(tmp_path), "audio": tiny_media.clips(tmp_path)}
    at_hand["video"] = {"": tiny_media.video(tmp_path)}
    files = {f"{kind}s": list(at_hand[kind].values())[: kinds.count(kind)] for kind in at_hand}
    parts = [part for kind in kinds.split() for part in ({"type": kind}, "and this")]
    example, adapter = Example(messages=[{"role": "user", "content": parts}], **files), tiny_media.adapter(name)
    found = answer_logits(adapter, [adapter.encode(example)])[:1]
    torch.testing.assert_close(found, own_greedy(adapter, example, 1), atol=2e-4, rtol=1e-4)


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


def faulty(base, **members):
    return type("Faulty", (base,), members)


@pytest.mark.parametrize(
    ("name", "wrong", "field"),
    [
        ("qwen3_vl", WithoutDeepstack, "decoder_arguments"),
        ("qwen2_5_vl", WithFlatPositions, "features_from"),
        ("llava", WithoutEncoders, "frozen_encoders"),
        ("llava", faulty(Llava, features_from=lambda _, given, at: given["nothing"]), "`features_from`: KeyError"),
        ("llava", faulty(Llava, features_from=lambda *_: {"embeddings": torch.ones(1, 48)}), "1 rows for 4"),
        ("llava", faulty(Llava, features_from=lambda *_: {"embeddings": torch.ones(4, 5)}), "features_from"),
        ("llava", faulty(Llava, decoder_arguments=lambda *_: None), "decoder_arguments"),
        ("llava", faulty(Llava, decoder_arguments=lambda *_: {"inputs_embeds": 1}), "decoder_arguments"),
        ("llava", faulty(Llava, seen_size=lambda _: 0), "seen_size"),
        ("llava", faulty(Llava, parts=Qwen2Audio.parts), "`parts`"),
        ("qwen2_audio", faulty(Qwen2Audio, rate=property(lambda own: own.processor.nothing)), "`rate`"),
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


def test_corrected_media_code_does_not_meet_the_features_of_the_wrong_code(tmp_path):
    code = "from parsp_mm.adapters.llava import Llava\nclass Mine(Llava):\n    def features_from(self, given, at):\n"
    code += "        return {{'embeddings': given['inputs_embeds'][0, at] * {}}}"
    model, processor = tiny_media.model("llava"), tiny_media.processor("llava")
    exec(code.format(-1), wrong := {"__name__": "notebook"})
    with pytest.raises(ParspError, match="features_from"):
        Learner(model, processor, adapter=wrong["Mine"])
    exec(code.format(1), right := {"__name__": "notebook"})
    assert check_adapter(model, processor, adapter=right["Mine"])


def test_a_size_overrules_a_checkpoints_own_limit(tmp_path):
    tiny_media.processor("qwen2_5_vl").save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "processor_config.json").read_text())
    stored["image_processor"] |= {"min_pixels": 3136, "max_pixels": 12_845_056}
    (tmp_path / "processor_config.json").write_text(json.dumps(stored))
    options = {"size": {"shortest_edge": 784, "longest_edge": 3136}}
    adapter = Qwen25Vl(tiny_media.model("qwen2_5_vl"), Qwen25Vl.load_processor(str(tmp_path), options))
    assert adapter.seen_size((500, 500)) == (56, 56)
    assert options == {"size": {"shortest_edge": 784, "longest_edge": 3136}}


def test_a_family_that_is_mostly_taught_text_gets_those_defaults_and_exports_its_processor(tmp_path):
    learner = Learner.from_pretrained(tiny_media.save(tmp_path / "model", "gemma3"))
    task = tiny_media.media_tasks("image", tmp_path)[0]
    assert learner.evaluate(task) > learner.learn(task)["naming"] + 0.2
    learner.export(tmp_path / "plain")
    assert learner._course.method.projection == "damped"
    assert transformers.AutoProcessor.from_pretrained(tmp_path / "plain").image_processor.size["height"] == 16


def test_paligemma_writes_a_box_downwards_first():
    convention, size = ADAPTERS["paligemma"].grounding, (2048, 1024)
    text = convention.write((20, 100, 400, 300), "a cat", size, size)
    assert text == "<loc0100><loc0010><loc0299><loc0199> a cat"
    assert convention.read(text, size, size) == (20, 100, 400, 300)


def test_a_run_refuses_a_processor_that_has_changed(tmp_path, no_figures):
    learner = Learner.from_pretrained(folder := tiny_media.save(tmp_path / "model", "llava"), method="lora")
    learner.learn(tiny.task("sizes", 4, metric="nll"))
    learner.save(tmp_path / "run")
    learner.processor.image_processor.image_std = (1.0, 1.0, 1.0)
    learner.processor.save_pretrained(folder)
    with pytest.raises(ParspError, match="the processor has changed"):
        Learner.load(tmp_path / "run")


@pytest.mark.parametrize("name", tiny_media.RECENT)
def test_a_family_that_old_transformers_gets_wrong_is_refused_there(name, monkeypatch):
    model = tiny_media.model(name)
    monkeypatch.setattr("parsp_mm.adapters.recent.transformers.__version__", "5.17.0")
    with pytest.raises(ParspError, match=r"needs transformers 5\.27 or later, and this is 5\.17\.0"):
        bind(name, model, None)
