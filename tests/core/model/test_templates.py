"""Tokens are the template's own, and only the assistant's are trained."""

import re
from itertools import groupby
from pathlib import Path

import pytest
import torch
import trl

import tiny
import tiny_media
from parsp_mm import Example, Learner, ParspError, Task
from parsp_mm.model.loading import bind
from parsp_mm.model.prompts import Prompter, Prompting
from parsp_mm.training.checks.layout import answer_logits

INPUTS = Path(__file__).parents[2] / "modalities/inputs"
REAL = {path.stem: path for path in sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))}
ADDED = r"<[|｜][^\s<>'\"]+>|<[a-z_]+\|>|</?(?:\w+_of_\w+|think|tool_call|tool_response|s|assistant)>|\[/?[A-Z_]{4,}\]"  # noqa: RUF001
SCHEMA = {"type": "object", "properties": {"id": {"type": "integer", "description": "Its number"}}, "required": ["id"]}
TOOLS = [{"type": "function", "function": {"name": "track", "description": "Find it", "parameters": SCHEMA}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "track", "arguments": {"id": 7319}}}


def turn(role, content, **others):
    return {"role": role, "content": content, **others}


CHAT = [turn("user", "FIRST"), turn("assistant", "Alpha"), turn("user", "SECOND"), turn("assistant", "Beta")]
CALLING = [
    turn("user", "FIRST"),
    turn("assistant", "", tool_calls=[CALL]),
    turn("tool", "SECOND", name="track", tool_call_id="abcdefghi"),
    turn("assistant", "Beta"),
]


def prompter(source=tiny.TEMPLATE, limit=9000, **settings):
    words = tiny.tokenizer(source)
    words.add_tokens(sorted(set(re.findall(ADDED, source))), special_tokens=True)
    return Prompter(words, 0, Prompting(max_tokens=limit, **settings), limit)


def trained_texts(of, row):
    runs = groupby(zip(row.tokens, row.trained, strict=True), key=lambda pair: bool(pair[1]))
    return [of.tokenizer.decode([token for token, _ in run]) for is_trained, run in runs if is_trained]


def own_text(of, turns, tools=None):
    for as_parts in (False, True):
        given = [one | {"content": [{"type": "text", "text": one["content"]}]} if as_parts else one for one in turns]
        try:
            text = of.tokenizer.apply_chat_template(given, tools=tools, tokenize=False)
        except Exception:
            continue
        if "Beta" in text and "'type': 'text'" not in text:
            return text


@pytest.mark.parametrize("name", REAL)
def test_every_real_template_trains_the_assistant_alone_or_says_why_not(name):
    chat = prompter(REAL[name].read_text())
    for turns, tools, first in ((CHAT, None, "Alpha"), (CALLING, TOOLS, "7319")):
        try:
            (row,) = chat.windows(Example(messages=turns, tools=tools or ()))
        except ParspError as error:
            assert tools and "chat_template" in str(error), "only tools may be refused"
            assert not re.search(r"track.*FIRST.*7319.*SECOND", own_text(chat, turns, tools) or "", re.DOTALL)
            continue
        tokens, expected = [*row.tokens, *row.closing], chat.tokenizer(own_text(chat, turns, tools))["input_ids"]
        assert tokens in (expected, [*expected, chat.end_token])
        before, after = trained_texts(chat, row)
        assert first in before and "Beta" in after and not re.search("FIRST|SECOND", before + after)
        ends = [token for at, token in enumerate(row.tokens) if row.trained[at] and not (*row.trained, 0)[at + 1]]
        assert set(ends) <= set(chat.stop_tokens)


@pytest.mark.parametrize("answer", ["warm", "<think>\nLike fire.\n</think>\n\nwarm"])
def test_a_generation_prompt_that_opens_a_thought_does_not_add_one(answer):
    chat = prompter((INPUTS / "open-think.jinja").read_text())
    row = chat.encode(Example("red", answer), None, "middle")
    expected = chat.tokenizer.apply_chat_template([turn("user", "red"), turn("assistant", answer)], tokenize=False)
    assert chat.tokenizer.decode(row.tokens) == expected.rstrip("\n")
    assert chat.template.reply_in(trained_texts(chat, row)[0]).strip() == "warm<end>"


def test_the_thinking_switch_is_an_option_and_reasoning_is_trained():
    source = REAL["qwen3"].read_text()
    off = prompter(source, template_options={"enable_thinking": False})
    assert trained_texts(off, off.encode(Example("red", "warm"), None, "middle")) == ["warm<|im_end|>"]
    thinking = Example(messages=[turn("user", "red"), turn("assistant", "warm", reasoning_content="Fire.")])
    for chat in (prompter(source), prompter()):
        assert trained_texts(chat, chat.windows(thinking)[0])[0].startswith("<think>\nFire.\n</think>\n\nwarm")


def test_the_space_before_an_answer_is_trained_and_a_missing_system_role_is_made_up_for():
    spaced = prompter(REAL["llava_next"].read_text())
    assert trained_texts(spaced, spaced.encode(Example("red", "warm"), None, "middle"))[0].startswith(" warm")
    gemma = prompter(REAL["gemma"].read_text())
    (row,) = gemma.windows(Example(messages=[turn("system", "Be brief."), *CHAT]))
    assert "user\nBe brief.\n\nFIRST" in gemma.tokenizer.decode(row.tokens)


def test_a_run_keeps_its_date_and_its_template(model_folder, tmp_path, no_figures):
    learner = Learner.from_pretrained(model_folder, chat_template=INPUTS / "dated.jinja")
    learner._course.record.setup.date = "2020-02-29"
    learner.save(tmp_path / "run")
    loaded = Learner.load(tmp_path / "run")
    assert "It is 29 Feb 2020." in loaded.processor.decode(loaded.encode(tiny.task("colours"))[0]["input_ids"])


def test_encode_gives_the_templates_tokens_and_honours_weights():
    learner = tiny.learner()
    (row,) = learner.encode(task := Task("t", INPUTS / "weight-zero.jsonl"))
    assert row["input_ids"] == learner.processor.apply_chat_template(list(task.rows("train")[0].messages))["input_ids"]
    assert learner.processor.decode([token for token in row["labels"] if token != -100]) == "tin<end>"


def test_a_long_conversation_or_document_trains_every_target_once():
    chat = prompter(limit=60)
    turns = [one for at in range(9) for one in (turn("user", f"q{at}"), turn("assistant", f"a{at}"))]
    rows = chat.windows(Example(messages=[turn("system", "S"), *turns]))
    assert [text for row in rows for text in trained_texts(chat, row)] == [f"a{at}<end>" for at in range(9)]
    assert len(rows) > 1 and all(chat.tokenizer.decode(row.tokens).startswith("<s>system\nS") for row in rows)
    pages = chat.windows(Example(text=(text := "the red ship " * 70)))
    assert [token for row in pages for token in row.targets] == [*chat.tokenizer(text)["input_ids"][1:], 0]
    assert max(row.length for row in (*rows, *pages)) <= 60


def test_conversations_documents_and_probes_are_learned_and_scored(tmp_path, no_figures):
    learner = tiny.learner(method={"name": "full", "lr": 3e-3}, training={"epochs": 40})
    chats, articles = INPUTS / "several-turns.jsonl", INPUTS / "documents.jsonl"
    assert learner.learn(Task("chats", chats, chats))["chats"] == 100
    assert len(learner._course.run.predictions(1, "chats")) == 4
    assert learner.learn(Task("articles", articles, articles, "nll"))["articles"] < 0.5
    probe = Example(text="Acme plant 0 opened in 1999 in", answer="Lyon")
    assert learner.evaluate(Task("probes", test=[probe], metric="cloze")) == 100
    learner.save(tmp_path)


def test_labels_that_are_special_tokens_are_scored():
    words = tiny.tokenizer()
    words.add_tokens(["<warm>", "<cold>"], special_tokens=True)
    model = tiny.model(vocab_size=max(tiny.VOCABULARY, len(words)))
    learner = Learner(model, words, method={"name": "full", "lr": 3e-3}, training={"epochs": 20})
    rows = [Example(row.prompt, f"<{row.answer}>") for row in tiny.examples("colours", 16)]
    assert learner.learn(Task("t", rows, rows)) == {"t": 100}


def test_a_token_without_an_embedding_is_named_with_its_row():
    words = tiny.tokenizer()
    words.add_tokens([f"<intent_{number}>" for number in range(tiny.VOCABULARY - len(words) + 1)])
    last = words.convert_ids_to_tokens(len(words) - 1)
    with pytest.raises(ParspError, match=f"row 2: the model has no embedding for the token '{last}'"):
        Learner(tiny.model(), words).learn(Task("t", [Example("blue", "cold"), Example("red", last)]))


def test_a_base_model_ends_its_turn_with_a_token_that_it_can_produce():
    model = tiny.model()
    model.lm_head.weight.data[2] = model.lm_head.weight.data[1]
    learner = Learner(model, tiny.tokenizer())
    assert learner.encode(Task("t", [Example("red", "warm")]))[0]["labels"][-1] == model.generation_config.eos_token_id


def test_a_typed_marker_places_the_picture_and_without_one_is_text():
    smol, qwen = (bind(name, tiny_media.model(name), tiny_media.processor(name)) for name in ("smolvlm", "qwen2_5_vl"))
    assert "the <image> tag" in smol.render(Example("What does the <image> tag do?"))
    assert "<image>" not in qwen.render(Example("<image>\nWhich colour?", image=INPUTS / "red.png"))
    assert re.search(r"Is .*image_pad.* red", qwen.render(Example("Is <image> red?", image=INPUTS / "red.png")))


@pytest.mark.parametrize("name", ["smolvlm", "qwen2_5_vl", "qwen3_vl", "llava"])
def test_two_pictures_give_the_models_own_logits(name):
    fitted = bind(name, tiny_media.model(name), tiny_media.processor(name))
    (example,) = Task("t", INPUTS / "two-images.jsonl").rows("train")
    with torch.no_grad():
        expected = fitted.model(**fitted.own_inputs(example), use_cache=False).logits[0, -1]
    torch.testing.assert_close(answer_logits(fitted, [fitted.encode(example)])[0], expected, atol=2e-4, rtol=1e-4)
