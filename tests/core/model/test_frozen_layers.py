import pytest
import torch

import tiny
import tiny_media
from parsp_mm import DirectUpdate, Example, Learner, registry
from parsp_mm.protection.region import region_size, select
from parsp_mm.protection.updates import attached
from parsp_mm.training import frozen_layers
from parsp_mm.training.frozen_layers import FrozenLayers


@pytest.mark.parametrize("checkpointing", [False, True])
def test_skipping_frozen_layers_gives_the_plain_losses_with_fewer_passes(checkpointing, monkeypatch):
    outcomes = []
    for least_share in (0.25, 2):
        monkeypatch.setattr(frozen_layers, "LEAST_SHARE", least_share)
        method = {"projection": "hard", "sparsity": 0.1, "depth_cost": 100, "null_space": False, "lr": 1e-2}
        training = {"epochs": 4, "batch_size": 4, "gradient_checkpointing": checkpointing}
        learner = Learner(tiny.model(num_hidden_layers=4), tiny.tokenizer(), method=method, training=training)
        passes = []
        learner._course.note_base_answers()
        learner.model.model.layers[0].mlp.register_forward_hook(lambda *_, passes=passes: passes.append(1))
        learner.learn(tiny.task("colours"))
        outcomes.append((learner._course.record.tasks[0].losses, len(passes)))
    assert outcomes[0][0] == pytest.approx(outcomes[1][0], abs=1e-4)
    assert outcomes[0][1] <= outcomes[1][1] - 12


@pytest.mark.parametrize(
    "family", [name for name, adapter in registry.adapters.entries().items() if name in tiny.CONFIGS]
)
def test_every_family_skips_exactly_or_not_at_all(family):
    adapter = tiny.learner(family)._course.backbone
    rows, last = tiny.encoded(adapter), adapter.blocks[-1].output.key
    with attached(adapter, DirectUpdate(adapter, [last]), 0) as parameters, adapter.batch(rows[2:5]) as batch:
        frozen, expected = (
            FrozenLayers.below(adapter, frozen_layers.count_frozen(adapter, parameters), rows),
            adapter.logits(batch.inputs, batch.answer_positions),
        )
        with frozen.skipping(batch):
            assert torch.allclose(adapter.logits(batch.inputs, batch.answer_positions), expected, atol=1e-4)
    assert frozen.count > 0 or family != "llama"


@pytest.mark.parametrize(("family", "count"), [("idefics3", 1), ("qwen3_vl", 0)])
def test_rows_with_pictures_skip_too_unless_the_picture_enters_again_above(family, count, tmp_path):
    adapter = tiny_media.adapter(family)
    rows = [adapter.encode(Example("what", name, image=path)) for name, path in tiny_media.pictures(tmp_path).items()]
    frozen = FrozenLayers.below(adapter, 1, rows)
    with torch.no_grad(), adapter.batch(rows) as batch:
        expected = adapter.logits(batch.inputs, batch.answer_positions)
        with frozen.skipping(batch):
            assert torch.allclose(adapter.logits(batch.inputs, batch.answer_positions), expected, atol=1e-4)
    assert frozen.count == count


def test_dropout_below_the_trained_layers_is_never_frozen_in():
    adapter = tiny.adapter(attention_dropout=0.1)
    assert FrozenLayers.below(adapter, 2, tiny.encoded(adapter)).count == 0


def test_a_cost_on_depth_trades_score_for_a_higher_floor_at_the_same_size():
    adapter = tiny.adapter(num_hidden_layers=8)
    scores = {block: [0, 10, 1, 1, 9, 1, 10, 2][block.layer] for block in adapter.blocks}
    regions = [select(adapter, scores, lambda block, _: list(range(block.units)), 0.0625, cost) for cost in (0, 0.2, 5)]
    assert [{int(key.partition(".")[0]) for key in region} for region in regions] == [{1, 6}, {4, 6}, {6, 7}]
    assert len({region_size(adapter, region) for region in regions}) == 1
