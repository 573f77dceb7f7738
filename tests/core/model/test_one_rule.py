"""Under every template that TRL ships, we train and score what a server builds from the export alone."""

import json
import re

import pytest
import tiny_chats
from tiny_chats import CALLING, CHAT, REAL, TOOLS, call, prompter, trained_runs, turn

from parsp_mm import Example, ParspError, Prediction, registry

SYSTEM = 'Be "brief",\n{{ and }} kind\\.'
WITHOUT_SYSTEM_ROLE = ("gemma", "mistral_v3")
ARGUMENTS = {"id": 7319, "fast": True, "note": 'it\'s "é", (a) <b>\n  c\\d', "code": "007"}
ARGUMENTS["from"] = {"to": [1.5, None, False, "x, y"]}


def switches(name):
    """TRL's variants for training have the switches of the published ones."""
    if name.endswith("_training") or not re.search(r"enable_thinking|\bthinking is", REAL[name].read_text()):
        return [{}]
    return [{"enable_thinking": on, "thinking": on} for on in (True, False)]


def served(chat, turns, tools, template, **options):
    """As a client must send them: in parts, or with arguments as text, where the template takes nothing else."""
    if chat.template.in_parts:
        turns = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in turns]
    as_text = json.loads(json.dumps(turns))
    for one in (one["function"] for each in as_text for one in each.get("tool_calls", ())):
        one["arguments"] = json.dumps(one["arguments"])
    options |= {"tools": tools or None, "chat_template": template, "add_generation_prompt": True}
    try:
        return chat.tokenizer.apply_chat_template(turns, **options)["input_ids"]
    except Exception:
        return chat.tokenizer.apply_chat_template(as_text, **options)["input_ids"]


def with_reasoning(turns):
    return [one | {"reasoning_content": "Ponder."} if one["role"] == "assistant" else one for one in turns]


def score(chat, question, metric, given=None):
    """Of an answer that is token for token what was trained."""
    written = chat.decode(list(chat.encode(given or question, None, "middle").targets))
    written = re.split("|".join(re.escape(chat.decode([one])) for one in chat.stop_tokens), written)[0]
    return registry.metrics.get(metric)().score(question, Prediction(text=chat.read(question, written)))


def can_call(chat, turns):
    """Whether the template itself writes all that there is."""
    try:
        text = chat.decode(served(chat, [*turns, turn("user", "?")], TOOLS, chat.source))
    except Exception:
        return False
    return "Find it" in text and all(word in text for word in re.findall("7319|SECOND|8420", str(turns)))


@pytest.mark.parametrize("name", REAL)
def test_prompts_stops_and_perfect_answers(name):
    words = tiny_chats.tokenizer(name)
    for options in switches(name):
        chat = prompter(words=words, system=SYSTEM, template_options=options)
        conversations = [(CHAT, ()), (with_reasoning(CHAT), ())]
        if is_calling := can_call(chat, CALLING):
            conversations += [(CALLING, TOOLS), (with_reasoning(CALLING), TOOLS)]
        for turns, tools in conversations:
            check_conversation(chat, turns, tools)
        check_thinking(chat)
        if is_calling:
            check_calls(chat)
        else:
            with pytest.raises(ParspError, match="chat_template"):
                chat.windows(Example(messages=CALLING, tools=TOOLS))
        own = served(chat, [turn("user", "FIRST")], (), chat.served_template)
        by_hand = [turn("system", SYSTEM), turn("user", "FIRST")]
        if name.removesuffix("_training") in WITHOUT_SYSTEM_ROLE:
            by_hand = [turn("user", f"{SYSTEM}\n\nFIRST")]
        assert own == served(chat, by_hand, (), chat.source, **options)
        assert list(chat.encode(Example("FIRST"), None, "middle").prompt) == own


def check_conversation(chat, turns, tools):
    example = Example(messages=turns, tools=tools)
    runs = [run for row in chat.windows(example) for run in trained_runs(row)]
    for at, (prompt, targets), question in zip((1, 3), runs, example.questions(), strict=True):
        assert prompt == served(chat, turns[:at], tools, chat.served_template)
        assert list(chat.encode(question, None, "middle").prompt) == prompt
        text = chat.decode(targets)
        assert (turns[at]["content"] or "7319") in text and not re.search("FIRST|SECOND|PARSP", text)
        is_on = not chat.thoughts.is_closed_by(chat.decode(prompt))
        assert ("Ponder." in text) == (is_on and "reasoning_content" in turns[at])
        assert targets[-1] in chat.stop_tokens and not set(targets[:-2]) & set(chat.stop_tokens)
        assert score(chat, question, "accuracy" if turns[at]["content"] else "tool-calls") == 100


def check_thinking(chat):
    prompt = chat.encode(Example("red"), None, "middle").prompt
    kept = chat.encode(Example("red", "warm"), None, "middle", thinks=True)
    is_on = not chat.thoughts.is_closed_by(chat.decode(list(prompt)))
    assert kept.prompt[: len(prompt)] == prompt and chat.decode(list(kept.targets)).lstrip().startswith("warm")
    assert (chat.thoughts.end in chat.decode(list(kept.prompt[len(prompt) :]))) == is_on
    for answer in ("<think>\nAdd.\n</think>\n\nFour.", "<think>Add.</think>Four.", "Add.\n</think>\n\nFour."):
        assert not is_on or score(chat, Example("2+2?", answer), "accuracy") == 100


def check_calls(chat):
    several = [call(id=7319), call("a-b.c", id=8420)]
    for text, calls in (("", [call(**ARGUMENTS)]), ("I {will}.", [call(id=7319)]), ("", several), ("", [call()])):
        turns = [turn("user", "FIRST"), turn("assistant", text, tool_calls=calls)]
        (question,) = Example(messages=turns, tools=TOOLS).questions()
        try:
            assert score(chat, question, "tool-calls") == 100
        except ParspError:
            assert text or len(calls) > 1, "only text beside a call, or several calls, may be refused"
    right, wrong = (
        Example(messages=[CALLING[0], turn("assistant", "", tool_calls=[call(fast=one)])], tools=TOOLS)
        for one in (True, False)
    )
    assert score(chat, right.questions()[0], "tool-calls", given=wrong) == 0
