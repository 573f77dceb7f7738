"""`test_cuda.py` runs these in a process of their own."""

import pytest
import torch
from accelerate import dispatch_model
from simulated import simulating

import tiny
import tiny_media
from parsp_mm import Example, Learner, Task
from parsp_mm.model import fingerprints

METHODS = {
    "damped": {},
    "hard": tiny.HARD,
    "o-lora": {"name": "o-lora"},
    "a-gem": {"name": "a-gem"},
    "keep-lora": {"name": "keep-lora"},
}


def spread(model):
    """As `device: spread` does, with the head on another device than the embeddings."""
    layers = model.get_decoder().layers
    later = [layers[-1], model.get_decoder().norm, model.get_output_embeddings()]
    paths = {module: path for path, module in model.named_modules()}

    def places(module):
        if module in later or not any(one in later for one in module.modules()):
            return {paths[module]: f"sim:{int(module in later)}"}
        return {path: place for child in module.children() for path, place in places(child).items()}

    return dispatch_model(model, places(model), main_device="sim:0")


def losses_of(learner, tasks):
    for task in tasks:
        learner.learn(task)
    learner.ask(tasks[0].rows("test")[0], max_new_tokens=2)
    return [loss for task in learner._course.record.tasks for loss in task.losses]


@pytest.fixture(autouse=True)
def little_work(monkeypatch):
    monkeypatch.setattr("parsp_mm.methods.parsp.LEAST_STEPS", 1)
    monkeypatch.setattr("parsp_mm.training.loop.EPOCHS", 2)
    # Each token that a model writes is a pass, and a simulated pass is slow.
    for module in ("protection.drift", "model.own_text", "model.own_media", "training.spill_over"):
        monkeypatch.setattr(f"parsp_mm.{module}.ANSWER_TOKENS", 3)
    monkeypatch.setattr("parsp_mm.protection.look_alikes.REQUEST_TOKENS", 2)


@pytest.fixture(autouse=True)
def room_on_the_first_device(monkeypatch):
    """The second has none, so that both ways run."""
    for module in ("room", "tracing"):
        monkeypatch.setattr(
            f"parsp_mm.model.{module}.with_room", lambda device, _: torch.device("cpu") if device.index else device
        )


def test_the_devices_refuse_to_mix():
    with simulating():
        for other in ("cpu", "sim:1"):
            with pytest.raises(RuntimeError, match="same device"):
                torch.ones(2, device="sim:0") + torch.ones(2, device=other)


@pytest.mark.parametrize("name", METHODS)
def test_a_spread_model_learns_as_on_the_host(name):
    if name == "o-lora":
        pytest.importorskip("peft")

    def taught(place):
        learner = Learner(place(tiny.model()), tiny.tokenizer(), method=METHODS[name])
        return losses_of(learner, [tiny.task(one, 8) for one in ("colours", "animals")]), learner

    expected, _ = taught(lambda model: model)
    with simulating():
        found, learner = taught(spread)
        assert learner.model.lm_head.weight.device == torch.device("sim:1")
    assert found == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("method", [{"memory_rows": 1}, {"projection": "hard", "sparsity": 0.4, "rank": 8}])
def test_a_spread_model_learns_where_to_look(method, tmp_path):
    rows = [
        Example(name, image=path, box=(30, 0, 50, 30), request="box")
        for name, path in tiny_media.pictures(tmp_path).items()
    ]

    def taught(place):
        model = place(tiny_media.model("idefics3"))
        return losses_of(
            Learner(model, tiny_media.processor("idefics3"), method=method), [Task("boxes", rows, rows, "grounding")]
        )

    expected = taught(lambda model: model)
    with simulating():
        assert taught(spread) == pytest.approx(expected, abs=0.02)


def test_a_devices_weights_are_fetched_only_when_they_change(monkeypatch):
    host, fetched, sha256 = tiny.model(), [], fingerprints._sha256
    before = fingerprints.fingerprint(host)
    host.lm_head.weight.data[3, :2] = host.lm_head.weight.data[3, :2].flip(0)
    after = fingerprints.fingerprint(host)
    monkeypatch.setattr(fingerprints, "_sha256", lambda tensor: fetched.append(tensor) or sha256(tensor))
    with simulating():
        model = spread(tiny.model())
        assert fingerprints.fingerprint(model) == before
        fetched.clear()
        model.lm_head.weight.data[3, :2] = model.lm_head.weight.data[3, :2].flip(0)
        assert fingerprints.fingerprint(model) == after != before
    assert [id(one) for one in fetched if one.is_floating_point()] == [id(model.lm_head.weight)]
