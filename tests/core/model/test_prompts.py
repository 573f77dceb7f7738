import pytest

import tiny
from parsp_mm import Example, ParspError
from parsp_mm.model.prompts import Prompter, Prompting

LONG = "colours " + "the " * 300 + "ship"


def prompter(limit=64, system=None, **tokenizer):
    return Prompter(tiny.tokenizer(**tokenizer), 0, Prompting(system=system), limit)


def texts(of, row):
    return of.tokenizer.decode(row.prompt), of.tokenizer.decode(row.targets)


def test_a_prompt_is_one_user_turn_and_the_answer_ends_as_the_template_ends_it():
    chat = prompter(system="Be brief.")
    row = chat.encode(Example("red", "warm"), None, "middle")
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "red"}]
    assert list(row.prompt) == chat.tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    assert texts(chat, row)[1] == "warm<end>"


def test_without_a_template_the_prompt_is_plain_text():
    plain = prompter(template=None)
    row = plain.encode(Example("red", "warm", instruction="Sort.", choices=["warm", "cold"]), None, "middle")
    assert texts(plain, row) == ("Sort.\nOptions: warm, cold\nred\nAnswer:", " warm<eos>")


def test_a_long_prompt_loses_its_middle_and_never_the_instruction_or_answer():
    chat = prompter(limit=40)
    row = chat.encode(Example(LONG, "big", instruction="Sort."), None, "middle")
    prompt, answer = texts(chat, row)
    assert row.was_cut
    assert 35 <= row.length <= 40
    assert prompt.startswith("<s>user\nSort.\ncolours the")
    assert prompt.endswith("the ship<end>\n<s>assistant\n")
    assert answer == "big<end>"


def test_a_text_can_lose_its_end_instead():
    chat = prompter()
    assert "\ncolours the the<end>" in texts(chat, chat.encode(Example(LONG, "big"), 3, "end"))[0]
    assert not chat.encode(Example("the", "big"), 3, "end").was_cut


def test_an_answer_that_does_not_fit_is_refused_with_its_row():
    with pytest.raises(ParspError, match=r"rows.csv, line 7: .*max_tokens"):
        tiny.adapter().encode(Example("red", LONG, origin="rows.csv, line 7"))


def test_a_text_adapter_refuses_media():
    with pytest.raises(ParspError, match="takes no image"):
        tiny.adapter().encode(Example("red", "warm", image="a.png"))
