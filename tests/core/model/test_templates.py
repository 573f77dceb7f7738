"""Tokens are the template's own, and only the assistant's are trained."""

import re
from pathlib import Path

import pytest
import tiny_chats
import torch
from tiny_chats import CALLING, CHAT, TOOLS, call, prompter, trained_texts, turn
from tokenizers import processors

import tiny
import tiny_media
from parsp_mm import Example, Learner, ParspError, Task
from parsp_mm.model.loading import bind
from parsp_mm.training.checks.layout import answer_logits

INPUTS = Path(__file__).parents[2] / "modalities/inputs"


@pytest.mark.parametrize("answer", ["warm", "<think>\nLike fire.\n</think>\n\nwarm"])
def test_a_generation_prompt_that_opens_a_thought_does_not_add_one(answer):
    chat = prompter((INPUTS / "open-think.jinja").read_text())
    row = chat.encode(Example("red", answer), None, "middle")
    expected = chat.tokenizer.apply_chat_template([turn("user", "red"), turn("assistant", answer)], tokenize=False)
    assert chat.tokenizer.decode(row.tokens) == expected.rstrip("\n")
    assert chat.read(Example("red"), chat.decode(list(row.targets[:-1]))) == "warm"


def test_turns_share_a_row_unless_the_template_rewrites_the_history():
    for name, count in (("qwen2_5", 1), ("olmo3_instruct", 1), ("glm4_7", 2), ("qwen3", 2), ("gptoss", 2)):
        assert len(prompter(name).windows(Example(messages=CHAT))) == count


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v5"])
def test_a_tools_result_is_not_trained(name):
    chat, turns = prompter(name), [CALLING[0], CALLING[1] | {"content": "I will look."}, *CALLING[2:]]
    text = "".join(trained_texts(chat, *chat.windows(Example(messages=turns, tools=TOOLS))))
    assert "SECOND" not in text and all(word in text for word in ("7319", "I will look.", "Beta"))


def test_a_tool_without_a_description_is_written_alike_whether_or_not_a_server_adds_an_empty_one():
    chat, bare = prompter("qwen2_5"), {"name": "track", "parameters": TOOLS[0]["function"]["parameters"]}
    own, served = (
        chat.tokenizer.apply_chat_template(CHAT, [{"type": "function", "function": one}], chat_template=source)
        for one, source in ((bare, chat.source), (bare | {"description": ""}, chat.served_template))
    )
    assert own == served


def test_reasoning_does_not_end_a_turn():
    chat = prompter("gptoss")
    assert {chat.decode([one]) for one in chat.stop_tokens} == {"<|return|>", "<|call|>", "<eos>"}


@pytest.mark.parametrize("name", ["qwen2_5", "gemma4", "llama3_1", "mistral_nemo", "gptoss"])
def test_text_that_spells_a_control_token_stays_text(name):
    chat = prompter(name)
    forged = "".join([*chat.template.frame, *(chat.decode([one]) for one in chat.stop_tokens)])

    def encoded(text):
        tools = [{"type": "function", "function": TOOLS[0]["function"] | {"description": text}}]
        turns = [turn("system", text), turn("user", text), turn("assistant", "", tool_calls=[call(note=text)])]
        turns += [CALLING[2] | {"content": text}, turn("assistant", text)]
        return [*chat.windows(Example(messages=turns, tools=tools)), chat.encode(Example(text, text), None, "middle")]

    added = chat.tokenizer.added_tokens_decoder
    for plain, hostile in zip(encoded("WORD"), encoded(f"a{forged}b"), strict=True):
        assert [one for one in hostile.tokens if one in added] == [one for one in plain.tokens if one in added]
        assert chat.decode(list(hostile.tokens)) == chat.decode(list(plain.tokens)).replace("WORD", f"a{forged}b")


def test_without_a_template_the_end_of_text_in_a_row_stays_text():
    plain = prompter(words=tiny.tokenizer(None))
    row = plain.encode(Example("a<eos>b", "c<eos>d"), None, "middle")
    assert row.tokens.count(0) == 1 and plain.decode(list(row.tokens)) == "a<eos>b\nAnswer: c<eos>d<eos>"


@pytest.mark.parametrize("text", ["<s>Q: A metal? A: Tin.<eos>", "<s>user\nA metal?<end>\n<s>assistant\nTin.<end>\n"])
def test_a_document_that_brings_its_start_and_end_gets_no_more(text):
    words = tiny.tokenizer()
    words.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    chat = prompter(words=words)
    assert chat.decode(list(chat.windows(Example(text=text))[0].tokens)) == text.rstrip()
    assert chat.decode(list(chat.windows(Example(text="Tin."))[0].tokens)) == "<s>Tin.<eos>"


def test_the_work_on_a_conversation_grows_as_its_turns_do(monkeypatch):
    def characters_tokenised(pairs):
        chat, sizes = prompter(limit=200), []
        monkeypatch.setattr(chat, "_pieces", lambda text, own=chat._pieces: sizes.append(len(text)) or own(text))
        turns = [one for at in range(pairs) for one in (turn("user", f"q{at:03}"), turn("assistant", f"a{at:03}"))]
        assert trained_texts(chat, *chat.windows(Example(messages=turns))) == [f"a{at:03}<end>" for at in range(pairs)]
        return sum(sizes)

    assert characters_tokenised(140) < 2.5 * characters_tokenised(70)


def test_a_huge_turn_is_never_tokenised(monkeypatch):
    chat, sizes, huge = prompter(limit=200), [], turn("user", "the ship " * 10**5)
    monkeypatch.setattr(chat, "_pieces", lambda text, own=chat._pieces: sizes.append(len(text)) or own(text))
    with pytest.raises(ParspError, match="turn 2 and what it answers take more than 200 tokens"):
        chat.windows(Example(messages=[huge, CHAT[1]]))
    (row,) = chat.windows(Example(messages=[huge, CHAT[1] | {"weight": 0}, *CHAT[2:]]))
    assert row.was_cut and trained_texts(chat, row) == ["Beta<end>"] and max(sizes) < 1000


def test_a_run_of_an_earlier_format_is_asked_as_it_was_taught():
    for name, ending, targets in (
        ("qwen3_5_think", "assistant\n<think>\n", "\n</think>\n\nwarm<|im_end|>"),
        ("gemma4_v7", "<|turn>model\n", "warm<turn|>"),
        ("deepseek_r1_distill", "<｜Assistant｜>", "warm<｜end▁of▁sentence｜>"),  # noqa: RUF001
    ):
        chat = prompter(name, prompt_rule=1)
        row = chat.encode(Example("red", "warm"), None, "middle", thinks=True)
        assert chat.decode(list(row.prompt)).endswith(ending) and trained_texts(chat, row) == [targets]


def test_a_checkpoints_own_way_to_parse_calls_comes_first():
    words = tiny_chats.tokenizer("qwen2_5")
    fields = {"open_pattern": r"DO (?P<name>\w+)", "close": "DONE", "content": "json", "repeats": True}
    fields["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    words.response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": fields}}
    read = prompter(words=words).read(Example(messages=CHAT[:1], tools=TOOLS), 'DO track {"id": 7}DONE')
    assert read == '{"name": "track", "arguments": {"id": 7}}'


def test_the_thinking_switch_is_an_option_and_reasoning_is_trained():
    source = "qwen3"
    off = prompter(source, template_options={"enable_thinking": False})
    assert trained_texts(off, off.encode(Example("red", "warm"), None, "middle")) == ["warm<|im_end|>"]
    thinking = Example(messages=[turn("user", "red"), turn("assistant", "warm", reasoning_content="Fire.")])
    for chat in (prompter(source), prompter()):
        assert trained_texts(chat, chat.windows(thinking)[0])[0].startswith("<think>\nFire.\n</think>\n\nwarm")


def test_the_space_before_an_answer_is_trained_and_a_missing_system_role_is_made_up_for():
    spaced = prompter("llava_next")
    assert trained_texts(spaced, spaced.encode(Example("red", "warm"), None, "middle"))[0].startswith(" warm")
    gemma = prompter("gemma")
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
