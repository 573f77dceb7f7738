import pytest
import torch

import tiny
import tiny_media
from parsp_mm import Example, registry
from parsp_mm.model import prompt_passes
from parsp_mm.model.batches import Encoded
from parsp_mm.model.checkpointing import set_checkpointing
from parsp_mm.model.frozen_layers import above_frozen_layers
from parsp_mm.model.prompt_passes import keep_prompts
from parsp_mm.training.checks.behaviour import can_share_prefixes
from parsp_mm.training.checks.check import check_before_training
from parsp_mm.training.checks.layout import answer_logits


def checked(backbone):
    check_before_training(backbone)
    return backbone


def outcome(backbone, rows, kept):
    """The answers' logits, and their gradient by a change that only the answers' positions feel."""
    matrix = backbone.blocks[0].output
    change = torch.zeros(matrix.shape, requires_grad=True)
    with backbone.keeping(kept), backbone.batch(rows, plain=kept is None) as batch:
        changed = batch.locate([range(row.predicting[0], row.length) for row in rows])

        def add(_, args, output):
            is_changed = torch.zeros(output.shape[:-1].numel()).index_fill(0, changed, 1).view(*output.shape[:-1], 1)
            return output + is_changed * (args[0] @ change.T)

        with matrix.module.register_forward_hook(add):
            logits = backbone.logits(batch.inputs, batch.answer_positions)
            return logits, torch.autograd.grad(torch.nn.functional.cross_entropy(logits, batch.targets), change)[0]


def assert_as_plain(backbone, rows, kept):
    torch.testing.assert_close(outcome(backbone, rows, kept), outcome(backbone, rows, None), atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("family", [name for name in registry.adapters.entries() if name in tiny.CONFIGS])
def test_every_family_gives_the_plain_logits_and_gradients(family):
    backbone = checked(tiny.adapter(family))
    rows = [*tiny.encoded(backbone), backbone.encode(Example("the cat", "a small pet"))]
    kept = keep_prompts(backbone, rows[4:], keep_prompts(backbone, rows[:4]))
    assert kept.holds(rows) == backbone.can_share(99)
    assert_as_plain(backbone, rows[:1:-1], kept)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "qwen2_5_vl", "paligemma", "qwen2_audio"])
def test_so_do_rows_with_media(family, tmp_path):
    backbone = checked(tiny_media.adapter(family))
    tasks = tiny_media.media_tasks("audio" if "audio" in family else "image", tmp_path)
    rows = [backbone.encode(example) for task in tasks for example in task.rows("train")]
    kept = keep_prompts(backbone, rows)
    assert kept.holds(rows) == (family != "paligemma")
    assert_as_plain(backbone, rows[1::2], kept)


def test_only_the_answers_are_computed_again_also_with_checkpointing():
    backbone = checked(tiny.adapter())
    rows = [Encoded.of((5, 6, 7, 8), (9, 10)), Encoded.of((5, 6, 7, 8), (11,)), Encoded.of((5, 6, 7, 8, 9), (12,))]
    kept = keep_prompts(backbone, rows)
    with backbone.keeping(kept), backbone.batch(rows) as batch:
        assert batch.inputs["input_ids"].tolist() == [[8, 9, 8, 9]]
    set_checkpointing(backbone.model, on=True)
    backbone.set_training(True)
    assert_as_plain(backbone, rows, kept)


@pytest.mark.parametrize("targets", [3, 4, 9])
def test_a_row_that_outgrows_a_sliding_window_is_computed_whole(targets):
    backbone = checked(tiny.adapter("mistral", sliding_window=8))
    short, row = (Encoded.of(range(20, 26), range(40, 40 + count)) for count in (1, targets))
    assert keep_prompts(backbone, [row]).holds([row]) == (row.length <= 8)
    assert_as_plain(backbone, [row], keep_prompts(backbone, [short]))


def test_prompts_that_would_not_fit_are_not_kept(monkeypatch):
    backbone = checked(tiny.adapter())
    rows = tiny.encoded(backbone)
    held = sum(one.nbytes for pair in keep_prompts(backbone, rows).past.buffers.values() for one in pair)
    assert held <= prompt_passes.kept_bytes(backbone, rows) < 2 * held
    monkeypatch.setattr(prompt_passes, "MOST_BYTES", held - 1)
    assert not keep_prompts(backbone, rows).holds(rows)


def test_the_check_finds_a_model_whose_keys_cannot_be_kept():
    backbone = tiny.adapter()
    layers = backbone.model.model.layers
    layers[2].self_attn = layers[1].self_attn
    assert not can_share_prefixes(backbone, backbone.probe_rows())


@pytest.mark.parametrize("family", [name for name in registry.adapters.entries() if name in tiny.CONFIGS])
def test_frozen_layers_run_once_and_change_no_logit(family):
    backbone = checked(tiny.adapter(family))
    rows, calls = tiny.encoded(backbone), []
    backbone.model.requires_grad_(False)
    backbone.layouts[-1].layer.requires_grad_(True)
    kept = above_frozen_layers(backbone, keep_prompts(backbone, rows), rows)
    backbone.blocks[0].output.module.register_forward_hook(lambda *_: calls.append(1))
    with backbone.keeping(kept):
        found = answer_logits(backbone, rows[::-2])
    assert not (calls and family in ("llama", "qwen3", "gpt2", "gpt_neox", "granite"))
    torch.testing.assert_close(found, answer_logits(backbone, rows[::-2], plain=True), atol=2e-4, rtol=1e-3)
