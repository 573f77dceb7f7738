"""The rules of GPM, SGP, GPCNS and their kin, against NumPy's SVD on whole stacks."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from parsp_mm.methods.method import make_method
from parsp_mm.protection.projected import Projector
from parsp_mm.protection.spans import Seen, folded, split

WIDTH = 24
shapes = st.tuples(st.integers(1, 20), st.integers(1, 20), st.integers(1, 20), st.integers(0, 999))


def of_rank(rows, columns, rank, seed):
    generator = np.random.default_rng(seed)
    return generator.normal(size=(rows, rank)) @ generator.normal(size=(rank, columns))


def tasks(count, width=WIDTH):
    """Inputs and gradients in columns, with a falling spectrum in directions of each task's own."""
    generator = np.random.default_rng(0)
    for _ in range(count):
        spread = np.linalg.qr(generator.normal(size=(width, width)))[0] * 0.5 ** np.arange(width)
        yield spread @ generator.normal(size=(width, 40)), spread @ generator.normal(size=(width, 5))


def absorbed(settings, stream):
    method, state = make_method(settings), {}
    for number, (inputs, gradients) in enumerate(stream):
        state = method.absorb(state, Seen(folded(torch.tensor(inputs)), torch.tensor(gradients), number))
        # As it is stored.
        state = {name: tensor.float().double() for name, tensor in state.items()}
        yield state


def dense(state):
    return Projector(state["basis"], state.get("strength")).apply(torch.eye(len(state["basis"])).double()).numpy()


def cut(matrix, share, power=1):
    left, values, _ = np.linalg.svd(matrix, full_matrices=False)
    count = max(1, int((np.cumsum(values**power) <= share * (values**power).sum()).sum()))
    count = int((values**power >= values[count - 1] ** power * (1 - 1e-5)).sum())
    return left[:, :count], values[:count]


def soft(basis, values, alpha):
    return np.eye(WIDTH) - basis @ np.diag((alpha + 1) * values / (alpha * values + values.max())) @ basis.T


def gpm_basis(basis, inputs, share):
    for direction in np.linalg.svd(inputs - basis @ basis.T @ inputs)[0].T:
        if np.linalg.norm(basis.T @ inputs) ** 2 >= share * np.linalg.norm(inputs) ** 2:
            break
        basis = np.column_stack([basis, direction])
    return basis


@given(shapes)
def test_proposition_1_the_right_vectors_give_the_gradients_null_space(shape):
    stack = of_rank(*shape)
    directions = split(folded(torch.tensor(stack.T)))[0]
    null = dense({"basis": directions})
    assert np.allclose(stack @ null, 0, atol=1e-6)
    assert round(np.trace(null)) == stack.shape[1] - np.linalg.matrix_rank(stack)


@given(shapes)
def test_proposition_2_the_left_vectors_span_the_range(shape):
    joined = of_rank(*shape)
    directions = split(folded(*torch.tensor(joined).chunk(2, dim=1)))[0].numpy()
    assert np.allclose(directions @ directions.T @ joined, joined, atol=1e-6)
    assert directions.shape[1] == np.linalg.matrix_rank(joined)


@pytest.mark.parametrize("incremental", [True, False])
def test_gpcns_gives_the_stacks_values_rank_and_scaling(incremental):
    stream, bases = list(tasks(8)), []
    for number, state in enumerate(absorbed({"name": "gpcns", "incremental": incremental}, stream)):
        stack, share = np.hstack([gradients for _, gradients in stream[: number + 1]]), 0.97 + 0.003 * number
        assert np.allclose(*(np.linalg.svd(one)[1] for one in (state["gradients"], stack)), atol=1e-5)
        bases.append(cut(stack, share)[0])
        basis, values = cut(np.hstack(bases), share)
        assert state["basis"].shape == basis.shape
        assert np.allclose(dense(state), soft(basis, values, 5), atol=1e-4)


@pytest.mark.parametrize("name", ["gpcns", "gpm+gpcns", "sgp+gpcns"])
def test_memory_is_bounded_over_100_tasks_unless_it_is_stacked(name):
    *_, state = absorbed({"name": name}, tasks(100))
    *_, stacked = absorbed({"name": name, "incremental": False}, tasks(100))
    assert max(tensor.numel() for tensor in state.values()) <= WIDTH**2
    assert stacked["gradients"].shape == (WIDTH, 500)
    assert np.allclose(dense(state), dense(stacked), atol=1e-4)


@pytest.mark.parametrize(("name", "power"), [("gpm+gpcns", 1), ("sgp+gpcns", 1), ("trgp+gpcns", 2)])
def test_the_merger_is_algorithm_1(name, power):
    stream, features, none = list(tasks(3)), np.zeros((WIDTH, 0)), np.zeros((WIDTH, 0))
    for number, state in enumerate(absorbed({"name": name}, stream)):
        inputs, share = stream[number][0], 0.97 + 0.003 * number
        own = cut(np.hstack([gradients for _, gradients in stream[: number + 1]]), share)[0]
        if name.startswith("sgp"):
            features = np.hstack([features, gpm_basis(none, inputs, share)])
        else:
            features = gpm_basis(features, inputs, share)
        basis, values = cut(np.hstack([own, features]), share, power)
        assert np.allclose(dense(state), soft(basis, values if number else np.ones_like(values), 1.5), atol=1e-4)


def test_gpm_and_sgp_follow_their_papers():
    stream, basis, strength = list(tasks(4)), np.zeros((WIDTH, 0)), np.zeros(0)
    states = zip(stream, absorbed({"name": "gpm"}, stream), absorbed({"name": "sgp"}, stream), strict=True)
    for number, ((inputs, _), hard, scaled) in enumerate(states):
        basis = gpm_basis(basis, inputs, 0.97 + 0.003 * number)
        values = np.linalg.norm(basis.T @ inputs, axis=1)
        strength = np.minimum(
            1, np.pad(strength, (0, len(values) - len(strength))) + 6 * values / (5 * values + values.max())
        )
        assert np.allclose(dense(hard), np.eye(WIDTH) - basis @ basis.T, atol=1e-5)
        assert np.allclose(dense(scaled), np.eye(WIDTH) - basis * strength @ basis.T, atol=1e-5)


def test_owm_equals_its_recursion():
    stream, projector = list(tasks(2)), np.eye(WIDTH)
    for vector in np.hstack([inputs / np.linalg.norm(inputs) for inputs, _ in stream]).T:
        projector -= np.outer(projector @ vector, vector @ projector) / (0.01 + vector @ projector @ vector)
    *_, state = absorbed({"name": "owm", "alpha": 0.01}, stream)
    assert np.allclose(dense(state), projector, atol=1e-5)


def test_adam_nscl_frees_the_weakest_directions():
    stream = list(tasks(3, width=8))
    energies, directions = np.linalg.eigh(sum(inputs @ inputs.T for inputs, _ in stream))
    null = directions[:, energies <= 10 * energies[0]]
    *_, state = absorbed({"name": "adam-nscl"}, stream)
    assert 0 < null.shape[1] < 8 and np.allclose(dense(state), null @ null.T, atol=1e-5)
