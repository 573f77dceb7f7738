import pytest
import torch
from torch.nn.functional import normalize

import tiny
from parsp_mm import Example
from parsp_mm.model.batches import Encoded
from parsp_mm.protection import moments, observing, tiles
from parsp_mm.protection.deltas import Delta
from parsp_mm.protection.moments import Moments
from parsp_mm.protection.tiles import Moment

CPU = torch.device("cpu")
EMPTY = Moments(rows=99, positions=None, layer_share=0.6)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def dense(moment):
    return torch.block_diag(*moment.tiles).float()


def rows_from(first, count=6):
    """They share no token and have one target, so each gradient is that of one lead."""
    return [Encoded.of([first + 5 * at + place for place in range(2 + at % 3)], [at % 2 + 9]) for at in range(count)]


def naive_pass(backbone, matrix, row):
    """The matrix's inputs, and the gradients of the target's lead by its outputs, from the model's own forward pass."""
    seen = []
    with matrix.module.register_forward_hook(lambda _, args, output: seen.extend([args[0], output.requires_grad_()])):
        logits = backbone.model(torch.tensor([row.inputs])).logits[0, -1]
    others = logits[torch.arange(len(logits)) != row.targets[0]]
    return seen[0][0].detach(), torch.autograd.grad(logits[row.targets[0]] - others.logsumexp(0), seen[1])[0][0]


def naive_moments(backbone, matrix, rows):
    """Of the answers' inputs, of the prompts', and of the answers' gradients."""
    passes = [naive_pass(backbone, matrix, row) for row in rows]
    gradients = torch.stack([own[-1] for _, own in passes])
    answers = torch.stack([inputs[-1] for inputs, _ in passes]) * gradients.square().sum(dim=1).mean().sqrt()
    prompts = torch.cat([inputs[:-1] * own[:-1].norm(dim=1, keepdim=True) for inputs, own in passes])
    return [vectors.T @ vectors / len(rows) for vectors in (answers, prompts, normalize(gradients, dim=1))]


def assert_near(found, expected):
    assert (found - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize(("width", "count", "side"), [(16, 1, 16), (17, 2, 9), (40, 3, 14)])
def test_a_moment_keeps_the_tiles_along_its_diagonal(width, count, side, monkeypatch):
    monkeypatch.setattr(tiles, "WIDEST_TILE", 16)
    vectors, owners = noise(30, width), torch.arange(width) // side
    moment = Moment.of(vectors[:10]) + Moment.of(vectors[10:])
    assert moment.tiles.shape == (count, side, side)
    torch.testing.assert_close(dense(moment)[:width, :width], vectors.T @ vectors * (owners[:, None] == owners))
    assert moment.energy == pytest.approx(float(vectors.square().sum()))
    assert moment.packed()[0].nbytes == tiles.stored_bytes(width)


@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
def test_packing_keeps_a_moments_weak_directions_beside_its_strong_ones(scale):
    turn = torch.linalg.qr(noise(40, 40)).Q
    lengths = scale * torch.logspace(0, -2, 40)
    back = Moment.unpacked(*Moment.of(lengths[:, None] * turn).packed(), CPU)
    torch.testing.assert_close((turn @ dense(back) @ turn.T).diagonal(), lengths.square(), atol=0, rtol=0.02)


def test_a_moment_of_nothing_can_be_packed():
    assert Moment.unpacked(*Moment.of(torch.zeros(1, 8)).packed(), CPU).energy == pytest.approx(0)


def test_the_moment_of_routed_experts_grows_no_further_than_its_bound():
    assert all(tiles.stored_bytes(width) < 1.1 * tiles.MOST_ENTRIES for width in (2**14, 128 * 768, 512 * 1024))


@pytest.mark.parametrize("shares_prefixes", [True, False])
def test_the_memory_adds_up_each_tasks_weighted_inputs_and_its_gradients(shares_prefixes):
    backbone, tasks = tiny.adapter(), [rows_from(20), rows_from(100, 4)]
    backbone.shares_prefixes = shares_prefixes
    memory = EMPTY.remember(backbone, tasks[0] * 2, 0).remember(backbone, tasks[1], 0)
    upper, for_facts = backbone.blocks[2:], backbone.blocks[1]
    assert memory.matrices(backbone) == [block.output for block in (*upper, for_facts)]
    for matrix in memory.matrices(backbone):
        answers, prompts, gradients = map(
            sum, zip(*(naive_moments(backbone, matrix, one) for one in tasks), strict=True)
        )
        assert_near(dense(memory.moment(matrix, "inputs")), answers + prompts)
        assert_near(dense(memory.moment(matrix, "gradients")), gradients)
    packed = [one for name, one in memory.tensors.items() if name.endswith((".inputs", ".gradients"))]
    assert memory.stored_bytes(backbone) == sum(one.nbytes for one in packed)


def test_the_sketch_estimates_how_far_a_change_moves_the_answers_leads(monkeypatch):
    monkeypatch.setattr(moments, "SKETCHES", 256)
    backbone, rows, change = tiny.adapter(), rows_from(20, 24), 0.01 * noise(48, 80)
    matrix, memory = backbone.blocks[-1].output, EMPTY.remember(backbone, rows, 0)
    (found,) = memory.disturbance({matrix.key: Delta(values=change)})
    answers = naive_moments(backbone, matrix, rows)[0]
    assert found == pytest.approx(float((change @ answers @ change.T / 48).trace().sqrt()), rel=0.1)
    moved = [
        gradients[-1] @ change @ inputs[-1] for row in rows for inputs, gradients in [naive_pass(backbone, matrix, row)]
    ]
    assert found == pytest.approx(float(torch.stack(moved).square().mean().sqrt()), rel=0.4)


def test_a_row_too_long_for_a_pass_is_remembered_too(monkeypatch):
    monkeypatch.setattr(observing, "POSITIONS_PER_PASS", 8)
    backbone = tiny.adapter()
    memory = EMPTY.remember(backbone, [backbone.encode(Example("red " * 20, "blue " * 20))], 0)
    assert memory.moment(backbone.blocks[-1].output, "gradients").energy == pytest.approx(1, rel=1e-2)


def test_remembering_leaves_a_trainable_model_as_it_was():
    backbone = tiny.adapter()
    backbone.model.requires_grad_(True)
    EMPTY.remember(backbone, tiny.encoded(backbone, "colours", 4), 0)
    assert all(one.requires_grad and one.grad is None for one in backbone.model.parameters())
    assert tiny.hooks(backbone.model) == 0


def test_a_moment_between_some_columns_is_that_part_of_its_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "WIDEST_TILE", 16)
    moment, columns = Moment.of(noise(30, 40)), torch.tensor([0, 5, 13, 14, 27, 39])
    torch.testing.assert_close(moment.between(columns).float(), dense(moment)[columns][:, columns])


@pytest.mark.parametrize(("columns", "rank"), [(None, 5), (torch.arange(0, 80, 10), 4)])
def test_the_hard_filters_basis_is_the_moments_strongest_directions(columns, rank):
    backbone, rows = tiny.adapter(), rows_from(20, 12)
    matrix, seen = backbone.blocks[-1].output, slice(None) if columns is None else columns
    found = EMPTY.remember(backbone, rows, 0).basis(backbone, matrix.source, columns, 5, 0.5)
    vectors, energies, _ = torch.linalg.svd(sum(naive_moments(backbone, matrix, rows)[:2])[seen][:, seen])
    assert found.clamped == (rank < 5)
    torch.testing.assert_close(found.energies, energies[:rank] / energies.sum(), atol=1e-3, rtol=0)
    torch.testing.assert_close((found.directions.T @ vectors[:, :rank]).abs(), torch.eye(rank), atol=0.02, rtol=0)
