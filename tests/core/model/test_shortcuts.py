"""Each shortcut against plain transformers."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
from parsp_mm.model.batches import Encoded, plan_passes
from parsp_mm.model.checkpointing import set_checkpointing
from parsp_mm.model.decoding import answer
from parsp_mm.model.losses import answer_losses

ADAPTERS = {family: tiny.adapter(family) for family in ("llama", "gpt2", "gemma2")}

# Few different tokens, so that rows share prefixes of every length, and some are prefixes of others.
TOKENS = st.lists(st.integers(3, 5), min_size=1, max_size=24).map(tuple)
ROWS = st.lists(st.builds(Encoded.of, TOKENS, TOKENS.map(lambda tokens: (*tokens[:4], 2))), min_size=1, max_size=6)


def plain_loss(model, row):
    labels = torch.tensor([[-100] * len(row.prompt) + list(row.targets)])
    return model(torch.tensor([row.prompt + row.targets]), labels=labels).loss * len(row.targets)


def plain_answer(adapter, row, limit):
    tokens = []
    while len(tokens) < limit:
        token = int(adapter.model(torch.tensor([[*row.prompt, *tokens]])).logits[0, -1].argmax())
        if token in (0, 2):
            break
        tokens.append(token)
    return tokens


@pytest.mark.parametrize("family", ADAPTERS)
@given(ROWS)
def test_shared_prefixes_give_each_rows_own_loss(family, rows):
    adapter = ADAPTERS[family]
    with torch.no_grad():
        expected = [float(plain_loss(adapter.model, row)) for row in rows]
    assert answer_losses(adapter, rows) == pytest.approx(expected, abs=1e-3)


def test_a_shared_prefix_is_computed_once_and_nothing_is_padded():
    rows = [Encoded.of((7,) * 30 + (token,) * token, (9, 2)) for token in (3, 4, 5)]
    with ADAPTERS["llama"].batch(rows) as batch:
        assert batch.inputs["input_ids"].shape == (1, 30 + 4 + 5 + 6)
    assert ADAPTERS["llama"].config._attn_implementation == "sdpa"


@pytest.mark.parametrize("checkpointing", [False, True])
def test_shared_prefixes_give_the_plain_gradients(checkpointing):
    adapter = tiny.adapter()
    model, rows = adapter.model.train(), tiny.encoded(adapter)
    expected = torch.autograd.grad(sum(plain_loss(model, row) for row in rows), list(model.parameters()))
    if checkpointing:
        set_checkpointing(model, on=True)
    with adapter.batch(rows) as batch:
        logits = adapter.logits(batch.inputs, batch.answer_positions)
        torch.nn.functional.cross_entropy(logits, batch.targets, reduction="sum").backward()
    torch.testing.assert_close([weight.grad for weight in model.parameters()], list(expected), atol=1e-3, rtol=1e-3)


def test_rows_longer_than_a_sliding_window_take_the_plain_path():
    adapter = tiny.adapter("mistral", sliding_window=6)
    rows = tiny.encoded(adapter)
    with torch.no_grad():
        expected = [float(plain_loss(adapter.model, row)) for row in rows]
    assert answer_losses(adapter, rows) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("shares_prefixes", [True, False])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@torch.no_grad()
def test_answers_are_greedy_whatever_the_draft_and_the_shipped_settings(family, shares_prefixes):
    adapter = tiny.adapter(family)
    adapter.shares_prefixes = shares_prefixes
    adapter.model.generation_config.update(do_sample=True, repetition_penalty=5.0)
    rows, expected = [], []
    for right, row in enumerate(tiny.encoded(adapter, count=8) * 2):
        greedy = plain_answer(adapter, row, 6)
        rows.append(Encoded.of(row.prompt, (*greedy[: right % 7], *[9] * (right % 2), 2)))
        expected.append(adapter.prompter.decode(greedy))
    assert answer(adapter, rows, 6) == expected


@torch.no_grad()
def test_a_miss_that_is_another_rows_answer_takes_one_more_pass_and_stays_in_the_context():
    adapter = tiny.adapter("gpt2", max_position_embeddings=16)
    missed = Encoded.of((7,) * 12, (9, 2))
    greedy = plain_answer(adapter, missed, 4)
    other = Encoded.of((8,), (*greedy, *[9] * 8, 2))
    assert len(greedy) == 4 and greedy[0] != 9 and adapter.can_share(16)
    lengths = []
    adapter.model.register_forward_pre_hook(
        lambda _, __, inputs: lengths.append(int(inputs["position_ids"].max()) + 1), with_kwargs=True
    )
    assert answer(adapter, [missed, other], 4)[0] == adapter.prompter.decode(greedy)
    assert [length for length in lengths if length > 12] == [13, 15]


def test_decoding_stops_at_the_end_of_the_models_context():
    adapter = tiny.adapter("gpt2", max_position_embeddings=16)
    long, short = Encoded.of((7,) * 15, (2,)), Encoded.of((7,), (2,))
    with torch.no_grad():
        expected = [adapter.prompter.decode(plain_answer(adapter, row, room)) for row, room in ((long, 2), (short, 8))]
    assert answer(adapter, [long, short], 8) == expected


def test_passes_hold_every_row_once_and_few_long_ones():
    rows = [Encoded.of((1,) * length, (2,)) for length in [5000, 2000, 2000, 2000] + [10] * 40]
    passes = plan_passes(rows)
    assert sorted(index for group in passes for index in group) == list(range(44))
    assert all(len(group) == 1 or len(group) * rows[group[-1]].length <= 4096 for group in passes)


def test_turns_of_one_conversation_share_a_pass_unless_rows_are_padded():
    adapter = tiny.adapter(max_position_embeddings=4096)
    rows = [Encoded.of((1,) * 1200 + (talk,) * length, (2,)) for length in (1200, 1300, 1400) for talk in (3, 4, 5)]
    assert adapter.passes(rows) == [[0, 3, 6, 1, 4, 7], [2, 5, 8]]
    adapter.shares_prefixes = False
    assert adapter.passes(rows) == plan_passes(rows)


@torch.no_grad()
def test_a_miss_that_comes_back_to_the_true_answer_is_drafted_again():
    adapter = tiny.adapter()
    prompt = tiny.encoded(adapter)[0].prompt
    greedy, passes = plain_answer(adapter, Encoded.of(prompt, (2,)), 12), []
    assert len(greedy) == 12 and greedy[0] != 9
    adapter.model.register_forward_pre_hook(lambda *_: passes.append(1))
    assert answer(adapter, [Encoded.of(prompt, (9, *greedy, 2))], 12) == [adapter.prompter.decode(greedy)]
    assert len(passes) == 4
