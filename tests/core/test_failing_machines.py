"""What a real checkpoint or a full device does, brought about by hand."""

import sys
from unittest.mock import MagicMock

import pytest
import torch
import transformers
from huggingface_hub.errors import GatedRepoError

import tiny
from parsp_mm import Learner, ParspError
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.lens import Lens
from parsp_mm.model.products import through_onednn


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def test_a_gated_model_says_how_to_get_in(monkeypatch):
    error = OSError("no access")
    error.__cause__ = GatedRepoError("gated", response=MagicMock())
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", raising(error))
    with pytest.raises(ParspError, match="is gated: accept its terms"):
        Learner.from_pretrained("some/model")


@pytest.mark.parametrize(("kind", "name"), [(Lens, "logits"), (Backbone, "logits")])
def test_a_full_device_is_not_blamed_on_the_adapter(kind, name, monkeypatch):
    monkeypatch.setattr(kind, name, raising(torch.OutOfMemoryError("out of memory")))
    with pytest.raises(torch.OutOfMemoryError):
        tiny.learner()


def test_the_benchmark_for_a_gpu_runs_on_a_tiny_shape(monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath)
    from benchmarks import gpu, random_models

    for with_peft in (False, True):
        assert gpu.one_task(random_models.TINY, random_models.random_task(2, 4, 4), 8 * with_peft)["seconds"] > 0


@pytest.mark.parametrize("with_peft", [False, True])
def test_the_ladder_scores_the_model_that_each_contender_trained(with_peft, monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath)
    from benchmarks import ladder

    learner, tasks = tiny.learner(), [tiny.task(name, metric="nll") for name in list(tiny.WORDS)[:2]]
    figures = ladder.stream(learner, tasks, with_peft)
    assert figures["FP"] == pytest.approx(sum(ladder.score(learner, task) for task in tasks) / 2)
    assert figures["AP"] != figures["FP"]
    assert figures["drift"] > 0


@pytest.mark.parametrize("name", ["lora", "o-lora", "kl-lora", "osf"])
def test_without_peft_its_methods_are_refused_before_any_work(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ParspError, match="pip install peft"):
        tiny.learner(method={"name": name})


def test_the_benchmark_counts_the_products_that_go_through_onednn(monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath)
    from benchmarks.whole_task import counted

    def multiply():
        with through_onednn([layer := torch.nn.Linear(300, 400)]):
            layer(torch.ones(5, 300))

    assert counted(multiply) == 2 * 5 * 300 * 400
