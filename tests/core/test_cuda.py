"""On GPUs wherever there are some, and on simulated devices everywhere. Nothing is downloaded."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import tiny
from parsp_mm import Learner, ParspError
from parsp_mm.store.audit import audit_run
from parsp_mm.training.loop import TaskTrainer

on_gpus = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
with_peft = pytest.mark.skipif(not find_spec("peft"), reason="peft is not installed")
METHOD = tiny.HARD


def taught(folder, method=METHOD, **settings):
    learner = Learner.from_pretrained(folder, method=method, training={"epochs": 2}, **settings)
    for name in ("colours", "animals"):
        learner.learn(tiny.task(name))
    return learner


@on_gpus
def test_a_gpu_gives_the_cpus_regions_and_losses_in_fp32(model_folder):
    cpu, gpu = (taught(model_folder, device=name, dtype="float32")._course.record.tasks for name in ("cpu", "cuda"))
    assert cpu[0].region == gpu[0].region
    assert gpu[0].losses == pytest.approx(cpu[0].losses, abs=1e-2)


@on_gpus
@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize("device", ["cuda", "spread"])
@pytest.mark.parametrize("method", [METHOD, {}, pytest.param({"name": "lora"}, marks=with_peft), {"name": "sgp+gpcns"}])
def test_a_bf16_stream_passes_its_audit(model_folder, tmp_path, device, method):
    taught(model_folder, method, device=device, dtype="bfloat16").save(tmp_path)
    assert audit_run(tmp_path, device="cuda").failures == []


@on_gpus
@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_is_rebuilt_bit_for_bit_on_another_device(model_folder, tmp_path, dtype, first, second):
    taught(model_folder, {}, device=first, dtype=dtype).save(tmp_path)
    assert audit_run(tmp_path, device=second).failures == []


@on_gpus
def test_an_edit_of_one_weight_on_a_gpu_is_noticed(model_folder):
    learner = taught(model_folder, device="cuda")
    learner.model.lm_head.weight.data[3, 2] += 1
    with pytest.raises(ParspError, match="changed outside the learner"):
        learner.learn(tiny.task("sizes"))


@on_gpus
def test_a_steps_passes_never_wait_for_the_device(model_folder, monkeypatch):
    gradient, steps = TaskTrainer._gradient, []

    def watched(*arguments):
        # The first step of a task brings its bases over.
        torch.cuda.set_sync_debug_mode("error" if arguments[-1] else "default")
        try:
            steps.append(gradient(*arguments))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return steps[-1]

    monkeypatch.setattr(TaskTrainer, "_gradient", watched)
    taught(model_folder, device="cuda")
    assert len(steps) == 8


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_spreading_needs_a_gpu(model_folder):
    with pytest.raises(ParspError, match="among GPUs, and there is none"):
        taught(model_folder, device="spread")


def test_on_simulated_devices():
    tests = Path(__file__).with_name("on_simulated_devices.py")
    done = subprocess.run([sys.executable, "-m", "pytest", "-qx", tests], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
