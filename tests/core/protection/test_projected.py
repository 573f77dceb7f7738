from contextlib import ExitStack

import pytest
import torch
from torch import nn

import tiny
import tiny_classifiers
from parsp_mm.model.blocks import Matrix
from parsp_mm.model.weights import Kernel, Weight
from parsp_mm.protection.projected import ProjectedSteps, ProjectedUpdate, Projector
from parsp_mm.protection.sources import gradient_rows
from parsp_mm.protection.spans import folded, split
from parsp_mm.protection.subspaces import Subspaces

# The first two take the two ways through a linear layer.
LAYERS = {
    "few rows": (lambda: nn.Linear(12, 9), (4, 12)),
    "many rows": (lambda: nn.Linear(12, 3), (2, 20, 12)),
    "kernel": (lambda: nn.Conv2d(3, 5, 2), (4, 3, 6, 6)),
}


def as_matrix(module):
    return Matrix("w", "w", module, (Kernel if isinstance(module, nn.Conv2d) else Weight)(module.weight))


def trained(update, module, inputs, make_optimiser, steps):
    with ExitStack() as undo:
        optimiser = make_optimiser(update.attach(undo))
        for _ in range(steps):
            optimiser.zero_grad()
            module(inputs).sin().sum().backward()
            optimiser.step()
        return update.deltas()["w"].values


def naive(matrix, inputs, make_optimiser, projector, steps):
    """The optimiser's own step on the whole weight, multiplied by a dense projector."""
    start, optimiser = matrix.weight.values.clone(), make_optimiser([matrix.module.weight])
    for _ in range(steps):
        before = matrix.weight.values.clone()
        optimiser.zero_grad()
        matrix.module(inputs).sin().sum().backward()
        optimiser.step()
        matrix.weight.values.copy_(before + (matrix.weight.values - before) @ projector)
    return matrix.weight.values - start


@pytest.fixture(params=LAYERS)
def layer(request):
    torch.manual_seed(0)
    build, shape = LAYERS[request.param]
    return as_matrix(build()), torch.randn(shape), torch.linalg.qr(torch.randn(12, 5)).Q


def test_a_soft_step_is_g_minus_g_s_lam_s(layer):
    matrix, inputs, basis = layer
    strength, sgd = torch.tensor([1.0, 0.9, 0.5, 0.2, 0.0]), lambda weights: torch.optim.SGD(weights, 0.01)
    found = trained(ProjectedUpdate([matrix], {"w": Projector(basis, strength)}), matrix.module, inputs, sgd, 3)
    expected = naive(matrix, inputs, sgd, torch.eye(12) - basis @ strength.diag() @ basis.T, 3)
    assert torch.allclose(found, expected, atol=1e-5) and "forward" not in vars(matrix.module)


def test_adam_nscl_projects_the_step_of_adam_on_raw_gradients(layer):
    matrix, inputs, basis = layer
    adam, projector = lambda weights: torch.optim.Adam(weights, 0.05), torch.eye(12) - basis @ basis.T
    found = trained(ProjectedSteps([matrix], {"w": Projector(basis)}), matrix.module, inputs, adam, 4)
    assert torch.allclose(found, naive(matrix, inputs, adam, projector / projector.norm(), 4), atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stride": 2, "padding": 1},
        {"stride": (1, 2), "padding": (2, 1), "dilation": 2},
        {"padding": "same", "dilation": 2, "padding_mode": "reflect"},
    ],
)
def test_a_projected_step_leaves_a_convolutions_old_outputs_alone(options):
    torch.manual_seed(0)
    matrix, old, new = as_matrix(nn.Conv2d(8, 4, 3, **options)), torch.randn(1, 8, 6, 6), torch.randn(3, 8, 6, 6)
    basis = split(folded(matrix.read(old).T))[0].float()
    before = matrix.module(old), matrix.module(new)
    update = ProjectedUpdate([matrix], {"w": Projector(basis)})
    matrix.weight.values.add_(trained(update, matrix.module, new, lambda weights: torch.optim.AdamW(weights, 0.1), 3))
    assert torch.allclose(matrix.module(old), before[0], atol=1e-5)
    assert (matrix.module(new) - before[1]).abs().max() > 0.1


def plain_gradients(adapter, rows):
    with adapter.batch(rows, plain=True) as batch:
        loss = nn.functional.cross_entropy(adapter.logits(batch.inputs, batch.answer_positions), batch.targets)
    found = torch.autograd.grad(loss, [matrix.weight.parameter for matrix in adapter.matrices])
    return {one.key: one.weight.orient(some.contiguous()) for one, some in zip(adapter.matrices, found, strict=True)}


@pytest.mark.parametrize(("family", "count"), [("llama", 1), ("gpt2", 12), ("resnet", 10)])
def test_gradient_rows_have_the_spectrum_of_autograds_gradient(family, count, classifiers):
    if family == "resnet":
        learner = tiny_classifiers.learner(classifiers[family], "gpm", epochs=1)
        learner.learn(task := tiny_classifiers.task("warm", count))
        adapter = learner._course.backbone
        rows = learner._course.workspace.encode(adapter, task, "train")
    else:
        rows = tiny.encoded(adapter := tiny.adapter(family), count=count)
    found = gradient_rows(adapter, adapter.matrices, rows)
    for key, expected in plain_gradients(adapter, rows).items():
        assert torch.dist(found[key].T @ found[key], expected.T @ expected) <= 1e-3 * expected.norm() ** 2
    assert tiny.hooks(adapter.model) == 0


def test_a_subspace_takes_gradients_or_half_of_each_source():
    rows = tiny.encoded(adapter := tiny.adapter())
    moments = {
        source: Subspaces(form="dense", keep=999, rows=99, positions=None, source=source)
        .remember(adapter, rows, 0)
        .tensors["1.mlp_in.moment"]
        for source in ("activations", "gradients", "both")
    }
    gradients = plain_gradients(adapter, rows)
    stack = torch.cat([gradients["1.mlp_in.0"], gradients["1.mlp_in.1"]]).double()
    assert torch.allclose(moments["gradients"], stack.T @ stack / stack.norm() ** 2, atol=1e-5)
    assert torch.allclose(moments["both"], (moments["activations"] + moments["gradients"]) / 2, atol=1e-6)
