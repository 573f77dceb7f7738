"""A tiny model is first trained to reason, in a loop that knows nothing of us."""

import random
from functools import cache

import pytest
import tiny_chats
import torch
from tiny_chats import trained_texts, turn

import tiny
from parsp_mm import Example, Learner, Task
from parsp_mm.model.decoding import answer
from parsp_mm.model.own_text import own_conversations, packaged_prompts
from parsp_mm.model.thinking import thinks
from parsp_mm.protection.drift import base_answers

# Longer than the 48 tokens to which a plain model's general answers are cut.
THOUGHT = " ".join(f"{word}{at}" for at, word in enumerate([*tiny.FILLERS, *tiny.WORDS, "so", "yes"], start=80))
ANSWER = "some one"
ASKED = [row.prompt[:40] for row in packaged_prompts("general")] + [
    row.prompt for name in tiny.WORDS for row in tiny.examples(name, 16, 5)
]


@cache
def reasoning_weights(name):
    words, generator = tiny_chats.tokenizer(name), random.Random(0)
    model = tiny.model(vocab_size=max(len(words), tiny.VOCABULARY)).train()
    optimiser = torch.optim.AdamW(model.parameters(), 5e-3)
    answered = turn("assistant", ANSWER, reasoning_content=THOUGHT)
    for _ in range(120):
        chats = [[turn("user", text), answered] for text in generator.sample(ASKED, 4)]
        batch = words.apply_chat_template(chats, padding=True, return_tensors="pt")
        model(**batch, labels=batch["input_ids"].where(batch["attention_mask"] > 0, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
    return model.state_dict()


def thinker(name, **settings):
    words = tiny_chats.tokenizer(name)
    model = tiny.model(vocab_size=max(len(words), tiny.VOCABULARY))
    model.load_state_dict(reasoning_weights(name))
    return Learner(model, words, **settings)


def written(learner, prompts):
    backbone = learner._course.backbone
    return answer(backbone, [backbone.encode(Example(text)) for text in prompts], 8)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
def test_a_plain_row_is_learned_after_the_models_own_reasoning(name):
    learner = thinker(name)
    backbone = learner._course.backbone
    (row,) = learner._course.encode(Task("t", [Example(ASKED[0], "warm")]), "train")
    whole = [turn("user", ASKED[0]), turn("assistant", "warm", reasoning_content=THOUGHT)]
    assert (
        backbone.prompter.decode(list(row.tokens))
        == learner.processor.apply_chat_template(whole, tokenize=False).rstrip()
    )
    assert trained_texts(backbone.prompter, row)[0].startswith("warm<|")
    # Scoring leaves room for the reasoning, and compares what follows it.
    rows = [Example(ASKED[0], ANSWER), Example(ASKED[1], f"<think>Another way.</think>{ANSWER}")]
    assert learner.evaluate(Task("t", test=rows[:1])) == learner.evaluate(Task("t", test=rows[1:])) == 100
    assert learner.ask(ASKED[0], max_new_tokens=4) == ANSWER


def test_the_anchor_and_the_drift_hold_whole_reasoning_and_whole_answers(monkeypatch):
    monkeypatch.setattr("parsp_mm.model.own_text.REASONED_REQUESTS", 8)
    backbone = thinker("qwen3")._course.backbone
    whole = f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}<|im_end|>"
    assert len(backbone.prompter.tokens(whole)) > 48
    assert whole in trained_texts(backbone.prompter, *map(backbone.encode, own_conversations(backbone, 4)))
    assert whole in backbone.prompter.decode(base_answers(backbone, [Example(ASKED[0])])["tokens"].tolist())


def test_a_model_that_does_not_think_or_is_told_not_to_is_taught_to_answer_at_once():
    rows = tiny.examples("colours", 2)
    for learner, expected in (
        (thinker("qwen3", template_options={"enable_thinking": False}), "warm<|im_end|>"),
        (tiny_chats.learner("qwen3", "<|im_end|>"), "<think>\n\n</think>\n\nwarm<|im_end|>"),
        (tiny_chats.learner("qwen3_5_think", "<|im_end|>", 64), "\n</think>\n\nwarm<|im_end|>"),
    ):
        backbone = learner._course.backbone
        assert not thinks(backbone, rows)
        assert trained_texts(backbone.prompter, *learner._course.encode(Task("t", rows), "train")) == [expected] * 2


def test_taught_plain_rows_at_the_defaults_it_still_reasons_on_other_requests():
    learner = thinker("qwen3")
    learner.learn(tiny.task("colours"))
    assert all(THOUGHT[:20] in text and "</think>" in text for text in written(learner, ASKED[:8]))


def test_a_stream_trains_on_the_models_own_reasoning_too(parsp, tmp_path, no_figures):
    """The config's rows are first encoded on a model without weights, which cannot say whether it thinks."""
    (base := thinker("qwen3")).model.save_pretrained(tmp_path / "base")
    base.processor.save_pretrained(tmp_path / "base")
    tiny.write_rows(tmp_path / "rows.jsonl", [Example(text, "warm") for text in ASKED[:1]])
    tasks = "tasks: [{name: t, train: rows.jsonl, test: rows.jsonl}]"
    (tmp_path / "config.yaml").write_text(f"model: base\nmethod: lora\ntraining: {{epochs: 1}}\n{tasks}")
    outcome = parsp("run", tmp_path / "config.yaml", "--out", tmp_path / "run")
    assert outcome.status == 0 and outcome.err.count("writes its own reasoning for 1 rows") == 1
