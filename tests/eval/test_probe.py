import json
import string

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

import tiny
from parsp_mm import Example
from parsp_mm.eval.overlap import ceiling, chance, ious, overlap
from parsp_mm.protection.attribution import Attribution

NEURONS = 100
PLANTED = {"x": range(0, 10), "y": range(6, 16)}


def planted_model(folder):
    """Layer 1's neurons 0-9 fire on the prompt `x` and write its answer `a`; 6-15 do so for `y` and `b`."""
    words = ["?", *string.ascii_lowercase]
    pieces = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "?"))
    pieces.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for turn in messages %}{{ turn.content }} {% endfor %}"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces, eos_token="?", chat_template=template
    ).save_pretrained(folder)
    model = tiny.model(vocab_size=len(words), intermediate_size=NEURONS, initializer_range=0.02)
    ffn = model.model.layers[1].mlp
    with torch.no_grad():
        model.model.embed_tokens.weight.copy_(torch.eye(len(words), 48))
        model.lm_head.weight.copy_(torch.eye(len(words), 48))
        for (prompt, neurons), answer in zip(PLANTED.items(), "ab", strict=True):
            for matrix in (ffn.gate_proj, ffn.up_proj):
                matrix.weight[list(neurons), words.index(prompt)] = 0.3
            ffn.down_proj.weight[words.index(answer), list(neurons)] = 0.02
    model.save_pretrained(folder)


@pytest.fixture
def planted(tmp_path):
    planted_model(tmp_path / "model")
    for prompt, answer in zip(PLANTED, "ab", strict=True):
        tiny.write_rows(tmp_path / f"{prompt}.jsonl", [Example(f"{other} {prompt}", answer) for other in "cdefghij"])
    (tmp_path / "probe.yaml").write_text(
        "model: ./model\nprobe: {top: 0.1, layers: [1, 1], resamples: 50}\n"
        "tasks: [{name: x, train: x.jsonl}, {name: y, train: y.jsonl}]"
    )
    return tmp_path / "probe.yaml"


def probed(parsp, config, *settings):
    out = config.with_name("out")
    done = parsp("probe", config, "--out", out, *(part for setting in settings for part in ("--set", setting)))
    assert done.status == 0, done.err
    return json.loads((out / "probe.json").read_text())


@pytest.mark.parametrize("attribution", ["screened", "exact"])
def test_the_planted_overlap_is_found_and_is_causal(parsp, planted, attribution, no_figures):
    found = probed(parsp, planted, f"probe.attribution={attribution}")
    assert found["iou"]["ffn"] == 4 / 16
    assert found["chance"] == pytest.approx(1 / 19)
    assert found["kinds"]["ffn"]["ceilings"]["x"]["value"] == [1, 1]
    scores = load_file(planted.with_name("out") / "scores.safetensors")
    assert scores["y/1.ffn"].mean(dim=0).topk(10).indices.sort().values.tolist() == list(PLANTED["y"])
    assert scores["x/1.attention"].shape == (8, 48)

    causal = {one["silenced"]: one for one in found["causal"]}
    assert {name: one["neurons"] for name, one in causal.items()} == {
        "nothing": 0,
        "own: x": 6,
        "own: y": 6,
        "shared": 4,
        "random": 6,
    }
    rise = {
        name: {task: loss - causal["nothing"]["loss"][task] for task, loss in one["loss"].items()}
        for name, one in causal.items()
    }
    for task, other in ("xy", "yx"):
        assert rise[f"own: {task}"][task] > 10 * abs(rise[f"own: {other}"][task])
        assert rise[f"own: {task}"][task] > 2 * rise["random"][task]


def test_a_task_against_itself_gives_one_and_the_report_has_its_figures(parsp, planted):
    found = probed(parsp, planted, "tasks.y.train=x.jsonl", "probe.attention=head", "probe.layers=[0, 2]")
    assert found["iou"] == {"ffn": 1, "attention": 1}
    assert found["kinds"]["attention"]["chance"] == pytest.approx([1 / 7] * 4)
    assert {path.name for path in planted.parent.glob("out/figures/*")} == {"layers.png", "map.png"}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("probe.layers=[1, 3]", "not a range within 0 to 2"),
        ("probe.top=5", "5% is 0.05"),
        ("probe.tops=0.1", "Did you mean 'top'"),
        ("tasks=[{name: x, train: x.jsonl}]", "two tasks or more"),
    ],
)
def test_a_mistake_is_one_message(parsp, planted, setting, message):
    done = parsp("probe", planted, "--out", planted.with_name("out"), "--set", setting)
    assert (done.status, message in done.err, done.err.count("\n")) == (2, True, 1)


def test_random_scores_give_chance_and_so_do_their_halves():
    generator = torch.Generator().manual_seed(0)
    first, second = ([torch.randn(32, 4000, generator=generator) for _ in range(8)] for _ in range(2))
    expected = chance([4000] * 8, 0.05)
    assert expected == pytest.approx(0.05 / 1.95)
    found = overlap(first, second, 0.05, 50, generator)
    assert found.value[0] == pytest.approx(expected, abs=0.006)
    assert found.low[0] < expected < found.high[0]
    assert ceiling(first, 0.05, 50, generator).value[0] == pytest.approx(expected, abs=0.006)


def test_the_overlap_is_that_of_plain_sets():
    generator = torch.Generator().manual_seed(0)
    first, second = ([torch.randn(5, width, generator=generator) for width in (40, 90)] for _ in range(2))

    def top(scores):
        means = scores.mean(dim=0).tolist()
        return set(sorted(range(len(means)), key=means.__getitem__)[-round(0.3 * len(means)) :])

    sets = [(top(one), top(other)) for one, other in zip(first, second, strict=True)]
    overall = sum(len(a & b) for a, b in sets) / sum(len(a | b) for a, b in sets)
    assert ious(first, second, 0.3)[0].tolist() == pytest.approx([overall, *(len(a & b) / len(a | b) for a, b in sets)])


@pytest.mark.parametrize("exact", [False, True])
def test_a_rows_scores_are_those_of_that_row_alone(exact):
    adapter = tiny.adapter()
    rows = [
        adapter.encode(Example(prompt, answer))
        for prompt, answer in (("a b c d", "one two"), ("e", "x"), ("f g", "big ship"))
    ]
    together = Attribution.measure(adapter, rows, 2)
    for block in adapter.blocks[2:4]:
        alone = [Attribution.measure(adapter, [row], 2) for row in rows]
        expected = [one.exact(block, range(block.units)) if exact else one.screen(block) for one in alone]
        torch.testing.assert_close(together.by_row(block, exact=exact), torch.stack(expected), atol=1e-4, rtol=1e-3)
