"""CGP and FS-DGPM against their rules, written out plainly."""

from contextlib import ExitStack

import numpy as np
import torch

from parsp_mm import Lesson
from parsp_mm.methods.baselines.cgp import Cgp
from parsp_mm.protection.spans import Seen
from tiny_classifiers import learner, task


def test_cgp_covers_each_class_by_itself_however_faint_it_is():
    generator = np.random.default_rng(0)
    classes = [size * generator.normal(size=(12, 3)) @ generator.normal(size=(3, 9)) for size in (10, 1, 0.01)]
    basis = np.zeros((12, 0))
    for inputs in classes:
        for direction in np.linalg.svd(inputs - basis @ basis.T @ inputs)[0].T:
            if np.square(basis.T @ inputs).sum() < 0.97 * np.square(inputs).sum():
                basis = np.column_stack([basis, direction])
    groups = [torch.tensor(inputs) for inputs in classes]
    found = Cgp().absorb({}, Seen(torch.cat(groups, dim=1), groups[0][:, :0], 0, groups))["basis"]
    np.testing.assert_allclose(found @ found.T, basis @ basis.T, atol=1e-8)


def test_cgp_joins_classes_that_look_alike(classifiers):
    taught = learner(classifiers["resnet"], "cgp")
    taught.learn(warm := task("warm"))
    backbone, rows = taught._course.backbone, taught._course.encode(warm, "train")
    assert [len(Cgp(similarity=least).grouped(backbone, rows, 0)) for least in (0.999, -1)] == [3, 1]


def test_a_step_of_fs_dgpm_follows_its_rule(classifiers):
    taught = learner(classifiers["vit"], {"name": "fs-dgpm", "uphill_lr": 0.1, "strength_lr": 5.0})
    taught.learn(task("warm"))
    course = taught._course
    memory, matrices = course.memory(), course.backbone.matrices
    goals = {name: [torch.randn_like(one.weight.values) for one in matrices] for name in ("new", "old")}

    def backward(rows):
        pairs = [pair for name in rows for pair in zip(matrices, goals[name], strict=True)]
        (loss := sum((one.weight.parameter.flatten(1) - goal).square().sum() / 2 for one, goal in pairs)).backward()
        return loss

    update = course.method.begin(Lesson(adapter=course.backbone, rows=[], seed=0, memory=memory))
    with ExitStack() as undo:
        update.attach(undo)
        before = [one.weight.values.clone() for one in matrices]
        update.rehearse(backward, ["new"], ["old"])
        for one, weight, new, old in zip(matrices, before, *goals.values(), strict=True):
            basis = memory.projector(one.source).basis
            strengths = torch.ones(basis.shape[1], requires_grad=True)
            moved = weight + 0.1 * (weight - new) @ basis @ strengths.diag() @ basis.T
            loss = ((moved - new).square().sum() + (moved - old).square().sum()) / 2
            gradient, slope = torch.autograd.grad(loss, [moved, strengths])
            strengths = (10 * (strengths - 5.0 * slope)).sigmoid()
            expected = gradient - gradient @ basis @ strengths.diag() @ basis.T
            torch.testing.assert_close(one.weight.parameter.grad.flatten(1), expected, atol=1e-3, rtol=1e-3)
            assert torch.equal(one.weight.values, weight)
