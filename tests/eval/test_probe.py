import json
import random
import string
from statistics import fmean

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

import tiny
import tiny_media
from parsp_mm import Example, Learner, Task
from parsp_mm.eval.overlap import ceiling, chance, ious, overlap
from parsp_mm.eval.probe_result import ProbeResult
from parsp_mm.eval.unit_scores import at_inputs
from parsp_mm.protection.attribution import Attribution
from parsp_mm.training.checks.layout import answer_logits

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
        ffn.down_proj.weight[:, :16] = 0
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
    assert {path.name for path in planted.parent.glob("out/figures/*")} == {
        f"{name}.{form}" for name in ("layers", "map") for form in ("png", "pdf", "svg")
    }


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


def test_with_labels_drawn_at_random_the_planted_overlap_falls_to_chance(parsp, planted, no_figures):
    # A neuron that writes `a` would still help every row that drew it.
    generator, letters, overlaps = random.Random(0), "cdefghijklmnopqrstuvw", []
    for _ in range(8):
        for prompt in PLANTED:
            rows = [Example(f"{other} {prompt}", generator.choice(letters)) for other in generator.sample(letters, 8)]
            tiny.write_rows(planted.with_name(f"{prompt}.jsonl"), rows)
        found = probed(parsp, planted, "probe.causal_rows=0")
        overlaps.append(found["iou"]["ffn"])
    # Twice the standard error of eight draws of 10 neurons among 100.
    assert fmean(overlaps) == pytest.approx(found["chance"], abs=0.04)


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


def test_the_planted_neurons_are_named_shown_silenced_and_made_a_region(parsp, planted, no_figures):
    found, result = probed(parsp, planted), ProbeResult(planted.with_name("out"))
    assert found["units"] == {task: {"1": list(neurons)} for task, neurons in PLANTED.items()}
    assert (len(result.units), result.overlaps["iou"][0]) == (20, 4 / 16)
    assert set(result.top_rows(1, 0, 8)["task"]) == {"x"} and set(result.top_rows(1, 15, 8)["task"]) == {"y"}

    learner = Learner.from_pretrained(
        planted.with_name("model"), method={"projection": "hard", "neurons": result.neurons("x"), "null_space": False}
    )
    model = learner.model
    logits = model.lm_head(model.model.norm(model.model.layers[1].mlp.down_proj.weight[:, 0]))
    assert result.promoted(1, 0) == learner.processor.convert_ids_to_tokens(logits.topk(5).indices)
    task, losses = Task("x", planted.with_name("x.jsonl"), planted.with_name("x.jsonl"), "nll"), []
    for factor in (0, 1, 2):
        with learner.scaled(result.neurons("x"), factor):
            losses.append(learner.evaluate(task))
    assert losses[0] > losses[1] == learner.evaluate(task) > losses[2]
    learner.learn(task)
    assert learner._course.record.tasks[0].region == {"1.ffn": list(PLANTED["x"])}


def test_a_score_at_the_media_is_what_turning_the_neuron_up_there_gains(tmp_path):
    backbone = tiny_media.adapter("llava")
    rows = [backbone.encode(Example("what", name, image=path)) for name, path in tiny_media.pictures(tmp_path).items()]
    block, row = backbone.blocks[1], rows[1]
    scores = at_inputs(backbone, [block], rows, 1, "media")["score/0.ffn"][1]

    def chance_of_answer(factor):
        factors = torch.ones(row.length, block.units)
        factors[list(row.media[0].places), scores.argmax()] = factor
        with block.output.module.register_forward_pre_hook(lambda _, args: args[0] * factors):
            return float(answer_logits(backbone, [row], plain=True)[0].log_softmax(0)[row.targets[0]])

    assert float(scores.max()) == pytest.approx((chance_of_answer(1.05) - chance_of_answer(0.95)) / 0.1, rel=0.02)


def test_a_run_is_probed_at_two_stages_and_they_are_compared(parsp, finished, tmp_path, no_figures):
    settings = "--set", "probe={rows: 8, causal_rows: 0, top: 0.2, positions: [answer, prompt]}"
    for stage in ("base", "animals"):
        assert parsp("probe", finished, "--out", tmp_path / stage, "--after", stage, *settings).status == 0
    before, after = (ProbeResult(tmp_path / stage).summary for stage in ("base", "animals"))
    names = "colours", "animals", "general"
    assert before["tasks"] == [f"{name} ({at})" for at in ("answer", "prompt") for name in names]
    assert parsp("compare", tmp_path / "base", tmp_path / "animals", "--out", tmp_path / "change").status == 0
    first = (tmp_path / "change/tables/change.csv").read_text().splitlines()[1].split(",")
    assert float(first[5]) == pytest.approx(100 * (after["iou"]["ffn"] - before["iou"]["ffn"])) and before != after

    parsp("probe", finished, "--out", tmp_path / "other", "--set", "probe={rows: 4, causal_rows: 0}")
    assert "other tasks, rows or settings" in parsp("compare", tmp_path / "base", tmp_path / "other").err


def plant_for_each_modality(backbone, rows):
    """Four of layer 0's neurons fire on each modality's own tokens alone, and write what helps its answers."""
    ffn, seen, slopes = backbone.decoder_module.layers[0].mlp, [], {}
    ffn.down_proj.weight.data.zero_()
    for kind, some in rows.items():
        for row in map(backbone.encode, some):
            own = list(row.media[0].places) if row.media else [row.prompt.index(backbone.prompter.tokens("#")[0]) - 1]
            with (
                ffn.register_forward_hook(lambda _, args, output: seen.append((args[0], output.requires_grad_()))),
                backbone.batch([row], plain=True) as batch,
            ):
                chance = backbone.logits(batch.inputs, batch.answer_positions)[0].log_softmax(0)[row.targets[0]]
                inputs, output = seen.pop()
                slope = torch.autograd.grad(chance, output)[0]
            slopes.setdefault(kind, []).append((inputs[0, own].detach(), slope[0, own]))
    inputs = torch.cat([one for some in slopes.values() for one, _ in some])
    with torch.no_grad():
        for number, (kind, own) in enumerate(slopes.items()):
            wanted = [float(other == kind) for other, some in slopes.items() for one, _ in some for _ in one]
            neurons = slice(4 * number, 4 * number + 4)
            ffn.gate_proj.weight[neurons] = ffn.up_proj.weight[neurons] = inputs.pinverse(1e-3) @ torch.tensor(wanted)
            slope = torch.cat([slope for _, slope in own]).sum(dim=0)
            ffn.down_proj.weight[:, neurons] = 1e-3 * (slope / slope.norm())[:, None]


def test_the_neurons_planted_for_three_modalities_are_found_and_shown(parsp, tmp_path, request):
    media = {"image": tiny_media.pictures(tmp_path), "audio": tiny_media.clips(tmp_path)}
    rows = {"text": [Example(f"{start}#<b>", "red") for start in "xz"]}
    rows |= {kind: [Example("", "red", **{kind: path}) for path in files.values()] for kind, files in media.items()}
    backbone = tiny_media.adapter("qwen2_5_omni_thinker")
    plant_for_each_modality(backbone, rows)
    backbone.save(tmp_path / "model")
    for kind, some in rows.items():
        tiny.write_rows(tmp_path / f"{kind}.jsonl", some)
    tasks = [{"name": kind, "train": f"{kind}.jsonl"} for kind in rows]
    probe = {"positions": "media", "layers": [0, 0], "top": 0.05, "causal_rows": 0}
    (tmp_path / "probe.yaml").write_text(json.dumps({"model": "./model", "probe": probe, "tasks": tasks}))

    found, result = probed(parsp, tmp_path / "probe.yaml"), ProbeResult(tmp_path / "out")
    assert found["units"] == {kind: {"0": list(range(4 * at, 4 * at + 4))} for at, kind in enumerate(rows)}
    assert [set(result.top_rows(0, 4 * at, 2)["task"]) for at in range(3)] == [{kind} for kind in rows]

    assert len(found["kinds"]["ffn"]["pairs"]) == 3
    written = (tmp_path / "out/report.html").read_text()
    assert all(part in written for part in ("data:image/jpeg", "data:audio/mpeg", "x#&lt;b&gt;"))

    # Asked for only now, so that all the above is checked without a browser too.
    page, requests = request.getfixturevalue("page"), []
    page.on("request", lambda sent: requests.append(sent.url))
    page.goto(address := (tmp_path / "out/report.html").as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [address]
    assert page.locator("img").evaluate_all("all => all.length > 2 && all.every(one => one.naturalWidth > 0)")
    assert (
        page.locator("audio").first.evaluate("async one => { one.muted = true; await one.play(); return one.duration }")
        > 0
    )
    assert "x#<b>" in page.inner_text("body")
