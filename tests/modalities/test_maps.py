"""Boxes as coverage maps: how they are written, read and taught."""

import math
from dataclasses import replace
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import tiny_media
from parsp_mm import Example, Learner, ParspError, Task
from parsp_mm.data.media.boxes import BOX_IN_HALVES, DEFAULT_BOX, iou
from parsp_mm.data.media.coverage import CoverageMap
from parsp_mm.modalities.boxes import Boxes
from parsp_mm.modalities.boxes.looking import graded_losses, watch
from parsp_mm.modalities.boxes.maps import digit_tokens, map_losses, map_targets, with_decoy
from parsp_mm.modalities.boxes.matching import matching_loss
from parsp_mm.modalities.boxes.taught_heads import looking_heads, matching_gains, matching_heads, taught_region
from parsp_mm.modalities.boxes.trimming import RIDGES, trim_matching
from parsp_mm.model.loading import bind
from parsp_mm.model.losses import summed_loss
from parsp_mm.model.wording import keep_wording, wording_of
from parsp_mm.protection.layers import NullSpaceLayer
from parsp_mm.protection.region import region_size
from parsp_mm.protection.updates import ConstrainedUpdate

SIZE, MAP = (640, 320), CoverageMap(side=8)


def parts(layers=2):
    """Of a model whose pictures are 6 x 6 tokens."""
    processor = tiny_media.processor("idefics3")
    processor.image_seq_len, processor.image_processor.max_image_size = 36, {"longest_edge": 96}
    vision = tiny_media.SIGLIP | {"image_size": 96}
    text = tiny_media.IDEFICS["text_config"] | {"num_hidden_layers": layers}
    return tiny_media.model("idefics3", vision_config=vision, text_config=text), processor


shared = cache(lambda: bind("idefics3", *parts()))


def boxed(folder):
    pictures = tiny_media.pictures(folder)
    boxes = {"red": (30, 0, 82, 30), "blue": (0, 60, 20, 100)}
    return [Example(f"{name} 7", image=pictures[name], box=box, request="box") for name, box in boxes.items()]


def span(length):
    return st.tuples(st.floats(0, 0.4), st.floats(0.3, 0.6)).map(lambda one: (one[0] * length, sum(one) * length))


def test_each_digit_is_the_ninths_of_its_cell():
    written = CoverageMap(side=3).write((10, 0, 25, 13), "it", (30, 30), (30, 30))
    assert written == "map 094031000"


@given(across=span(SIZE[0]), down=span(SIZE[1]))
def test_a_box_is_read_back_to_a_quarter_of_a_cell(across, down):
    box = (across[0], down[0], across[1], down[1])
    found = MAP.read(MAP.write(box, "it", SIZE, SIZE), SIZE, SIZE)
    assert all(abs(got - wanted) <= SIZE[at % 2] / 32 for at, (got, wanted) in enumerate(zip(found, box, strict=True)))


def test_the_smallest_box_is_read_as_its_cell_and_the_largest_as_the_picture():
    assert MAP.read(MAP.write((90, 50, 92, 51), "it", SIZE, SIZE), SIZE, SIZE) == (80, 40, 160, 80)
    assert MAP.read(MAP.write((0, 0, *SIZE), "it", SIZE, SIZE), SIZE, SIZE) == (0, 0, *SIZE)


def test_an_unsure_or_short_map_still_names_its_box():
    sure = MAP.write(box := (160, 40, 480, 200), "it", SIZE, SIZE)
    assert MAP.read(sure.translate(str.maketrans("09", "25")), SIZE, SIZE) == box
    assert MAP.read(sure[:-3], SIZE, SIZE) == MAP.read(sure + "999", SIZE, SIZE) == box
    assert iou(MAP.read(sure[:-1] + "9", SIZE, SIZE), box) > 0.9


@pytest.mark.parametrize("text", ["", "Yes.", "box 3546", "map " + "0" * 64, "map " + "9" * 55])
def test_other_text_names_no_box(text):
    assert MAP.read(text, SIZE, SIZE) is None


def test_a_map_is_the_default_only_where_the_tokens_are_one_fine_square():
    assert shared().grounding == CoverageMap(side=6)
    assert tiny_media.adapter("idefics3").grounding is bind("smolvlm-centred", *parts()).grounding is DEFAULT_BOX
    model, processor = parts()
    processor.image_processor.do_image_splitting = True
    assert bind("idefics3", model, processor).grounding is DEFAULT_BOX


def test_a_run_goes_on_with_the_wording_that_it_recorded():
    centred = wording_of(bind("smolvlm-centred", *parts()))
    for name, recorded, kept in [
        ("idefics3", {}, BOX_IN_HALVES),
        ("idefics3", centred, DEFAULT_BOX),
        ("smolvlm-centred", wording_of(shared()), CoverageMap(side=6)),
    ]:
        keep_wording(backbone := bind(name, *parts()), recorded)
        assert backbone.grounding == kept


def test_each_digit_is_equally_far_from_its_token_whatever_the_row_says(tmp_path):
    backbone, example = shared(), boxed(tmp_path)[0]
    changes = [{}, {"prompt": "a far longer phrase"}, {"prompt": "<image>\nit"}, {"instruction": "<image> Look."}]
    distances = {
        row.predicting[target] - place
        for row in (backbone.encode(replace(example, **change)) for change in changes)
        for target, place in zip(map_targets(backbone, row), row.media[0].places, strict=True)
    }
    assert len(distances) == 1


def test_a_decoy_changes_the_maps_digits_and_nothing_else(tmp_path):
    backbone = shared()
    row, other = backbone.encode(boxed(tmp_path)[0]), backbone.encode(Example("how many", "7"))
    decoy, digits = with_decoy(backbone, row), map_targets(backbone, row)
    changed = [at for at, pair in enumerate(zip(row.targets, decoy.targets, strict=True)) if pair[0] != pair[1]]
    assert changed and set(changed) <= set(digits) and map_targets(backbone, decoy) == digits
    assert (decoy.prompt, decoy.focus) == (row.prompt, row.focus)
    assert with_decoy(backbone, other) is other


def test_a_map_that_is_not_the_grid_is_refused(tmp_path):
    backbone = bind("idefics3", *parts())
    backbone.adapter.grounding = MAP
    with pytest.raises(ParspError, match="`grounding` maps 64 cells, and its `grid` has 36"):
        with_decoy(backbone, backbone.encode(boxed(tmp_path)[0]))


def test_the_loss_is_that_of_the_true_coverage_and_not_of_the_decoy(tmp_path):
    backbone = shared()
    rows = [backbone.encode(Example("how many", "7")), with_decoy(backbone, backbone.encode(boxed(tmp_path)[0]))]
    with torch.no_grad(), backbone.batch(rows) as batch:
        found = graded_losses(backbone, batch, torch.zeros(len(batch.targets)))
        chances = backbone.logits(batch.inputs, batch.answer_positions).softmax(1)
    expected = [-math.log(chances[at, target]) for at, target in enumerate(batch.targets)]
    places = [len(rows[0].targets) + target for target in map_targets(backbone, rows[1])]
    cells = chances[places][:, digit_tokens(backbone)].tolist()
    means = [sum(digit * chance for digit, chance in enumerate(own)) / sum(own) for own in cells]
    mass = (sum((mean / 9) ** 2 for mean in means) + sum(share**2 for share in rows[1].focus)) / 36
    for at, own, mean, share in zip(places, cells, means, rows[1].focus, strict=True):
        hump = [math.exp(-((digit - mean) ** 2) / 2.88) for digit in range(10)]
        pull = sum(one / sum(hump) * math.log(one / sum(hump) / chance) for one, chance in zip(hump, own, strict=True))
        expected[at] = (mean - 9 * share) ** 2 / 2.88 * 0.6 / (mass + 0.15) + 3 * pull
    assert found.tolist() == pytest.approx(expected, rel=1e-3)


def test_where_a_cell_is_covered_in_two_of_three_rows_the_likeliest_digit_is_seven():
    logits = torch.zeros(10, requires_grad=True)
    optimiser = torch.optim.Adam([logits], 0.1)
    for _ in range(200):
        optimiser.zero_grad()
        map_losses(logits.log_softmax(0).expand(3, 1, -1), torch.tensor([[0.0], [1], [1]])).sum().backward()
        optimiser.step()
    assert int(logits.argmax()) == 7


def test_the_heads_are_taught_each_digits_own_token(tmp_path):
    backbone = bind("idefics3", *parts())
    rows = [with_decoy(backbone, backbone.encode(one)) for one in boxed(tmp_path)]
    with torch.no_grad(), backbone.batch(rows) as batch:
        found = Boxes(backbone, 2.0).loss(batch, 0 * batch.weights) - Boxes(backbone, 1.0).loss(
            batch, 0 * batch.weights
        )

    expected, chosen = 0.0, looking_heads(backbone)
    for row in rows:
        attentions = tiny_media.eager_attentions(backbone, row)
        first, picture = row.predicting[map_targets(backbone, row)[0]], row.media[0].places[0]
        for block, heads in chosen.items():
            for cell in range(37):
                expected -= float(attentions[block.layer][0, heads, first + cell, picture + cell].log().mean())
    assert float(found) == pytest.approx(expected / len(chosen), rel=1e-3)


@cache
def deep():
    """With a layer between those that fetch a map's tokens."""
    return bind("idefics3", *parts(layers=30))


def test_a_token_in_the_box_is_taught_its_own_phrase_and_not_another_rows(tmp_path):
    backbone, examples = deep(), boxed(tmp_path)
    rows = [backbone.encode(one) for one in (*examples, replace(examples[1], prompt=examples[0].prompt))]
    ((block, heads),) = matching_heads(backbone).items()
    assert block not in looking_heads(backbone)

    def read(some):
        with torch.no_grad(), backbone.batch(some) as batch:
            watch(backbone, batch)
            graded_losses(backbone, batch, torch.zeros(len(batch.targets)))
            queries, keys = batch.inputs["regrouping"].watched[block.layer]
            queries, keys = queries[heads], keys.repeat_interleave(len(queries) // len(keys), dim=0)[heads]
            at = batch.positions[0]
            return float(matching_loss(backbone, batch, queries, keys)), queries[:, at], keys[:, at]

    expected, alone = 0.0, [read([row])[1:] for row in rows]
    for row, (queries, keys), other in zip(rows, alone, (1, 0, 1), strict=True):
        end, rival = row.media[0].start - 1, alone[other][1][:, rows[other].media[0].start - 1]
        assert row.tokens[end] == backbone.prompter.tokenizer.convert_tokens_to_ids("7")
        for place, share in zip(row.media[0].places, row.focus, strict=True):
            for head in range(len(heads)):
                seen = keys[head, : place + 1].clone()
                own = float((seen @ queries[head, place]).softmax(0)[end])
                seen[end] = rival[head]
                mistaken = float((seen @ queries[head, place]).softmax(0)[end])
                expected -= share * math.log(own) + (1 - share) * math.log(1 - own) + share / 2 * math.log(1 - mistaken)
    assert read(rows)[0] == pytest.approx(expected / len(heads), rel=1e-3)


def test_only_the_matching_heads_queries_and_keys_learn_faster():
    backbone = deep()
    ((block, heads),) = matching_heads(backbone).items()
    gains, (queries, keys, _) = matching_gains(backbone), block.feeds
    assert set(gains) == {queries.matrix.key, keys.matrix.key}
    assert (gains[queries.matrix.key] > 1).nonzero().flatten().tolist() == queries.rows[heads].flatten().tolist()
    assert (gains[keys.matrix.key] > 1).nonzero().flatten().tolist() == keys.rows[-1].tolist()


def test_a_gained_change_is_stored_as_it_was_trained_and_stays_in_the_null_space():
    backbone, generator = deep(), torch.Generator().manual_seed(0)
    ((block, heads),) = matching_heads(backbone).items()
    part = block.slices(heads)[0]
    basis = torch.linalg.qr(torch.randn(part.shape[1], 3, generator=generator)).Q
    layer = NullSpaceLayer(part, basis, matching_gains(backbone)[part.matrix.key])
    free = layer.free.data.normal_(generator=generator)
    expected = 25 * (free - free @ basis @ basis.T)
    torch.testing.assert_close(layer.added(torch.eye(part.shape[1])).T, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(layer.delta().values, expected, atol=1e-4, rtol=0)


def test_trimming_is_a_ridge_regression_on_the_pictures_and_the_phrases(tmp_path):
    backbone, generator = deep(), torch.Generator().manual_seed(0)
    (block,) = matching_heads(backbone)
    rows, seen = [backbone.encode(one) for one in boxed(tmp_path)], []
    with block.feeds[0].matrix.module.register_forward_pre_hook(lambda _, args: seen.append(args[0][0])):
        for row in rows:
            with torch.no_grad(), backbone.batch([row], plain=True) as batch:
                backbone.logits(batch.inputs, batch.answer_positions)
    units = [(one / one.norm(dim=1, keepdim=True), row.media[0]) for one, row in zip(seen, rows, strict=True)]
    pictures = torch.cat([one[list(span.places)] for one, span in units]) / math.sqrt(2 * 36)
    phrases = torch.cat([one[: span.start] for one, span in units]) / math.sqrt(2)
    width, gains = pictures.shape[1], matching_gains(backbone)
    basis = torch.linalg.qr(torch.randn(width, 3, generator=generator)).Q
    parts = block.slices(list(range(block.units)))[:2]
    layers = [NullSpaceLayer(part, basis, gains[part.matrix.key]) for part in parts]
    for layer in layers:
        layer.free.data.normal_(generator=generator)
    before = [layer.delta().values for layer in layers]

    trim_matching(backbone, ConstrainedUpdate(layers), rows)
    for layer, change, inputs, ridge in zip(layers, before, (pictures, phrases), RIDGES, strict=True):
        free, is_matching = inputs - inputs @ basis @ basis.T, gains[layer.key] > 1
        wanted = torch.cat([inputs @ change.T, torch.zeros(width, len(change))])
        fitted = torch.linalg.lstsq(torch.cat([free, math.sqrt(ridge / width) * torch.eye(width)]), wanted).solution.T
        assert not torch.allclose(fitted, change, atol=0.1)
        expected = torch.where(is_matching[:, None], fitted, change)
        torch.testing.assert_close(layer.delta().values, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("epochs", "null_space", "is_trimmed"), [(None, True, True), (1, True, True), (None, False, False)]
)
def test_a_task_is_trimmed_unless_nothing_is_protected(tmp_path, monkeypatch, capsys, epochs, null_space, is_trimmed):
    monkeypatch.setattr("parsp_mm.modalities.boxes.MAP_STEPS", 1)
    method = {"projection": "hard", "sparsity": 0.15, "rank": 8, "null_space": null_space}
    learner = Learner(*parts(layers=30), method=method)
    learner.learn(Task("boxes", boxed(tmp_path), epochs=epochs))
    assert ("is trimmed" in capsys.readouterr().err) == is_trimmed


def test_where_room_is_short_the_matching_heads_give_way_first():
    backbone = deep()
    looking = {block.key: heads for block, heads in looking_heads(backbone).items()}
    share = region_size(backbone, looking) / backbone.size
    assert [taught_region(backbone, share * times) for times in (0.9, 1.1)] == [{}, looking]
    assert taught_region(backbone, 1).keys() - looking.keys() == {block.key for block in matching_heads(backbone)}


def test_the_shuffled_control_gives_each_row_another_picture_and_keeps_its_place(tmp_path, monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath)
    from benchmarks.shuffled import with_other_pictures

    for name, size in (("wide", (200, 100)), ("tall", (50, 200))):
        Image.new("RGB", size).save(tmp_path / f"{name}.png")
    rows = [Example("it", image=tmp_path / f"{name}.png", box=(0, 10, 40, 50)) for name in ("wide", "tall")]
    found = [(row.image, row.box) for row in with_other_pictures(rows)]
    assert found == [(str(rows[1].image), (0, 20, 10, 100)), (str(rows[0].image), (0, 5, 160, 25))]


def test_a_task_of_maps_trains_the_upper_layers_and_is_validated_by_its_own_loss(tmp_path):
    rows = boxed(tmp_path)
    learner = Learner(
        *parts(layers=6),
        method={"projection": "hard", "sparsity": 0.15, "rank": 8, "null_space": False},
        training={"epochs": 3},
    )
    learner.learn(Task("boxes", rows, validation=rows))
    backbone, entry = learner._course.backbone, learner._course.record.tasks[0]
    assert min(block.layer for block in backbone.blocks if block.key in entry.region) == 4
    decoys = [with_decoy(backbone, backbone.encode(row)) for row in rows]
    loss = summed_loss(backbone, decoys, lambda _, batch: Boxes(backbone).loss(batch, 0 * batch.weights))
    assert entry.validation_losses[-1] == pytest.approx(loss / sum(len(row.targets) for row in decoys), rel=1e-3)
    assert entry.validation_losses[-1] < entry.losses[0]


@pytest.mark.parametrize(("least", "others", "steps"), [(192, 0, 15), (5, 0, 5), (192, 2, 3)])
def test_a_task_that_is_mostly_maps_gets_more_epochs(tmp_path, monkeypatch, least, others, steps):
    monkeypatch.setattr("parsp_mm.modalities.boxes.MAP_STEPS", least)
    learner = Learner(*parts(), method="lora")
    learner.learn(Task("boxes", boxed(tmp_path) + [Example(f"how many {at}", "7") for at in range(others)]))
    assert len(learner._course.record.tasks[0].losses) == steps
