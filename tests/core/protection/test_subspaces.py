import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
from parsp_mm import Example, ParspError
from parsp_mm.model.batches import Encoded
from parsp_mm.protection import sources
from parsp_mm.protection.memory import fold
from parsp_mm.protection.sources import sample_positions
from parsp_mm.protection.subspaces import Subspaces

SOURCE = "1.mlp_out"


def memory(form="bounded", keep=999, positions=None):
    return Subspaces(form=form, keep=keep, rows=256, positions=positions)


@given(st.integers(4, 40), st.lists(st.integers(1, 30), min_size=1, max_size=5), st.integers(0, 99))
def test_the_untruncated_incremental_basis_is_the_dense_eigendecomposition(width, counts, seed):
    generator = torch.Generator().manual_seed(seed)
    parts = [torch.randn(count, width, generator=generator) for count in counts]
    factor = torch.zeros(width, 0)
    for part in parts:
        factor = fold(factor, part, keep=width)
    everything = torch.cat(parts).double()
    covariance = everything.T @ everything
    values = torch.linalg.eigvalsh(covariance).flip(0)[: factor.shape[1]]
    factor, slack = factor.double(), 1e-5 * float(values[0])
    assert factor.shape[1] == min(width, sum(counts))
    torch.testing.assert_close(factor.T @ factor, torch.diag(values), atol=slack, rtol=0)
    torch.testing.assert_close(covariance @ factor, factor * values, atol=10 * slack * float(values[0]) ** 0.5, rtol=0)


@pytest.mark.parametrize("count", [10, 50])
def test_truncation_keeps_the_strongest_directions(count):
    vectors = torch.randn(count, 20, generator=torch.Generator().manual_seed(0))
    expected = torch.linalg.svdvals(vectors)[:3]
    torch.testing.assert_close(fold(torch.zeros(20, 0), vectors, keep=3).norm(dim=0), expected)


def naive_covariance(model, rows):
    seen = []
    with (
        torch.no_grad(),
        model.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, x: seen.append(x[0][0])),
    ):
        for row in rows:
            model(torch.tensor([row.inputs]))
    vectors = torch.cat(seen)
    vectors = vectors / vectors.norm(dim=1, keepdim=True)
    return vectors.T @ vectors / len(vectors)


@pytest.mark.parametrize("shares_prefixes", [True, False])
@pytest.mark.parametrize("form", ["bounded", "dense"])
def test_each_task_adds_its_unpadded_covariance_with_equal_weight(form, shares_prefixes, monkeypatch):
    monkeypatch.setattr(sources, "POSITIONS_PER_FOLD", 50)
    adapter = tiny.adapter()
    adapter.shares_prefixes = shares_prefixes
    few, many = tiny.encoded(adapter, "colours", 3), tiny.encoded(adapter, "animals", 70)
    moment = memory(form).remember(adapter, few, 0).remember(adapter, many, 0).tensors[f"{SOURCE}.moment"]
    expected = naive_covariance(adapter.model, few) + naive_covariance(adapter.model, many)
    torch.testing.assert_close(moment.float() if form == "dense" else moment @ moment.T, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("form", ["bounded", "dense"])
def test_a_column_slice_gets_the_basis_of_the_restricted_activations(form):
    adapter, columns = tiny.adapter(), torch.arange(0, 80, 4)
    rows = tiny.encoded(adapter)
    remembered = memory(form).remember(adapter, rows, 0)
    basis = remembered.basis(SOURCE, columns, rank=128, max_share=0.5)
    expected = torch.linalg.eigh(naive_covariance(adapter.model, rows)[columns][:, columns]).eigenvectors[:, -10:]
    assert basis.clamped
    torch.testing.assert_close(basis.directions @ basis.directions.T, expected @ expected.T, atol=1e-3, rtol=0)

    values = torch.linalg.eigvalsh(naive_covariance(adapter.model, rows))
    covered = pytest.approx(float(values[-5:].sum()), abs=1e-4)
    assert remembered.capacity(5, 0.5)[SOURCE] == {"width": 80, "free": 75, "covered": covered}


def test_memory_is_bounded_and_shared_between_matrices_with_one_input():
    adapter = tiny.adapter()
    remembered = memory(keep=6)
    for word in ("red", "cat", "ship"):
        remembered = remembered.remember(adapter, [adapter.encode(Example(word, "yes"))], 0)
    moments = [tensor for key, tensor in remembered.tensors.items() if key.endswith("moment")]
    assert len(moments) == 3 * 4
    assert {moment.shape[1] for moment in moments} == {6}


def test_half_of_the_sampled_positions_are_answers():
    rows = [Encoded.of((1,) * 20, (2, 3))] * 50
    chosen = [at for some in sample_positions(rows, 60, 0) for at in some]
    assert (len(chosen), sum(at >= 19 for at in chosen)) == (60, 30)
    assert max(chosen) < 21
    assert sum(map(len, sample_positions(rows, 400, 0))) == 400


def test_an_input_that_was_never_remembered_is_an_error():
    with pytest.raises(ParspError, match="cannot be protected"):
        memory().basis(SOURCE, None, 8, 0.5)
