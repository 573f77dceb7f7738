"""Files as other tools write them. Each is read whole, or what is left over is named."""

import bz2
import json
from pathlib import Path

import numpy as np
import pytest
import soundfile

from parsp_mm import Example, ParspError, Prediction, Task
from parsp_mm.eval.tool_calls import ToolCalls
from parsp_mm.studies.grid import plan_runs

INPUTS = Path(__file__).with_name("inputs")
FRUIT = {"prompt": "Name a fruit.", "answer": "pear"}
COLOUR = {"prompt": "Which colour?", "answer": "red", "image": str(INPUTS / "red.png")}
FIRST_ROWS = {
    "images-list.jsonl": COLOUR,
    "image-path-column.csv": COLOUR,
    "llava.json": COLOUR,
    "audios-list.jsonl": {"prompt": "Which pitch?", "answer": "low", "audio": str(INPUTS / "low.wav")},
    "context-column.jsonl": {"prompt": "The ferry leaves at nine.", "instruction": "When does the ferry leave?"},
    "passage-column.jsonl": {"prompt": "The shop opened at eight.\nis the shop open", "answer": "true"},
    "options-column.jsonl": {"choices": ["A) cork", "B) lead"], "answer": "A"},
    "choice-by-index.jsonl": {"answer": "ice"},
    "indented-code.jsonl": {"answer": "    y = x * 2\n    return y"},
    "gbk.csv": {"prompt": "今天下雨了", "answer": "天气"},
    "leading-quote.tsv": {"prompt": '"Wow" is all I can say.'},
    "documents.jsonl": {"text": "Acme plant 0 opened in 1999 in Lyon."},
    "preferences.jsonl": {"answer": "On its way.", "rejected": "Dunno."},
    "messages-and-answer.jsonl": {"answer": "42"},
    "two-images.jsonl": {"images": [str(INPUTS / "red.png"), str(INPUTS / "blue.png")]},
    **dict.fromkeys(["conversations.jsonl", "content-parts.jsonl", "prompt-completion-turns.jsonl"], FRUIT),
    "rows.jsonl.gz": FRUIT,
}


def rows(file, **settings):
    return Task("t", INPUTS / file, **settings).rows("train")


def written(folder, *content):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, content)))
    return folder / "rows.jsonl"


@pytest.mark.parametrize("file", FIRST_ROWS)
def test_the_first_row(file):
    assert FIRST_ROWS[file].items() <= rows(file)[0].to_dict().items()


@pytest.mark.parametrize("name", ["system-turn", "several-turns", "tool-turns", "reasoning-content", "weight-zero"])
def test_a_conversation_is_printed_as_it_was_written(parsp, name):
    file = INPUTS / f"{name}.jsonl"
    assert [*map(json.loads, parsp("data", file).out.splitlines())] == [*map(json.loads, file.read_text().splitlines())]


def test_a_file_has_the_digest_that_stored_runs_know_it_by():
    stored = json.loads((INPUTS / "digests-0.1.json").read_text())
    assert {file: Task("t", INPUTS / file).digest("train") for file in stored} == stored


def test_system_history_and_calls_become_turns():
    contents = [turn["content"] for turn in rows("system-history.jsonl")[0].messages]
    assert contents == ["Reply in French.", "What is 3 plus 4?", "Sept.", "And doubled?", "Quatorze."]
    (question,) = rows("tool-call-with-text.jsonl")[0].questions()
    assert question.answer == 'Let me look.\n{"name": "clock", "arguments": {}}'


def test_sharegpt_calls_and_a_conversation_in_a_compressed_table(tmp_path):
    turns = [
        ("human", "Hi"),
        ("function_call", '{"name": "f", "arguments": {"a": 1}}'),
        ("observation", "2"),
        ("gpt", "2"),
    ]
    cell = json.dumps([{"from": role, "value": text} for role, text in turns]).replace('"', '""')
    (tmp_path / "rows.csv.bz2").write_bytes(bz2.compress(f'conversations\n"{cell}"\n'.encode()))
    (row,) = rows(tmp_path / "rows.csv.bz2")
    assert [turn["role"] for turn in row.messages] == ["user", "assistant", "tool", "assistant"]
    assert row.messages[1]["tool_calls"][0]["function"] == {"name": "f", "arguments": {"a": 1}}


def test_each_row_gets_its_stretch_of_a_clip(tmp_path):
    assert [soundfile.info(row.audio).duration for row in rows("clip-offsets.jsonl")] == pytest.approx([0.15, 0.15])
    soundfile.write(tmp_path / "steps.wav", np.repeat([0.25, 0.5], 8000), 8000)
    (row,) = rows(written(tmp_path, {"audio_filepath": "steps.wav", "offset": 1, "duration": 0.5, "text": "high"}))
    assert (row.answer, set(soundfile.read(row.audio)[0])) == ("high", {0.5})


def test_quotes_headers_and_encodings(parsp):
    assert len(rows("stray-quotes.tsv")) == 4
    assert "If the header is missing" in parsp("data", INPUTS / "no-header.tsv").err
    assert rows("no-header.tsv", columns={"prompt": "#2", "answer": "#1"})[0].prompt == "I was charged twice, again"
    assert "no column 'answer'" in parsp("data", INPUTS / "instruction-without-answer.jsonl").err
    assert "set the task's `encoding`" in parsp("data", INPUTS / "one-stray-byte.csv").err
    assert "line 3: not valid utf-8" in parsp("data", INPUTS / "one-stray-byte.csv", "--set", "encoding=utf-8").err
    assert plan_runs(str(INPUTS / "no-break-space.yaml"))[0].config.model == "my-model"


def test_options_that_are_numbers_are_taken_as_typed(tmp_path):
    assert rows(written(tmp_path, {"question": "0+1?", "choices": ["1", "0"], "answer": 1}))[0].answer == "1"


def test_an_unused_column_is_named_and_unused_media_stop_the_run(parsp, tmp_path):
    assert "not used: 'hint'" in parsp("data", written(tmp_path, FRUIT | {"hint": "green"}, FRUIT | {"hint": "a"})).err
    file = written(tmp_path, FRUIT | {"scan": "a.png"})
    with pytest.raises(ParspError, match="line 1: the column 'scan' holds media"):
        rows(file)
    assert rows(file, ignore_columns=["scan"])[0].to_dict() == FRUIT


def test_preferences_need_a_trainer_of_the_users_own(parsp, config):
    outcome = parsp("run", config, "--dry-run", "--set", f"tasks.0.train={INPUTS / 'preferences.jsonl'}")
    assert (outcome.status, "a trainer of your own" in outcome.err) == (2, True)


@pytest.mark.parametrize(
    ("text", "score", "malformed"),
    [
        ('<tool_call>\n{"arguments": {"id": 0}, "name": "track"}\n</tool_call>', 100, False),
        ('{"name": "track", "parameters": {"id": 0}}', 100, False),
        ('[TOOL_CALLS]track[ARGS]{"id": 0}', 100, False),
        ("<tool_call>\n<function=track>\n<parameter=id>\n0\n</parameter>\n</function>\n</tool_call>", 100, False),
        ("<tool_call>track<arg_key>id</arg_key><arg_value>0</arg_value></tool_call>", 100, False),
        ("<|tool_call_start|>[track(id=0)]<|tool_call_end|>", 100, False),
        ('<tool_call>\n{"name": "track", "arguments": {"id": 1}}\n</tool_call>', 0, False),
        ('<tool_call>\n{"name": "track", "arguments": {"id": 0}\n</tool_call>', 0, True),
        ("Shipped.", 0, False),
    ],
)
def test_calls_are_scored_by_name_and_arguments(text, score, malformed):
    call, reply = rows("tool-turns.jsonl")[0].questions()
    metric, made = ToolCalls(), Prediction(text=text)
    assert (metric.score(call, made), metric.details(call, made)["malformed"]) == (score, malformed)
    assert metric.score(reply, made) == 100 * (text == "Shipped.")


def test_a_conversation_needs_a_place_for_each_file():
    with pytest.raises(ParspError, match="0 places for images"):
        Example(messages=[{"role": "user", "content": "Hi"}], images=["a.png"])


def test_the_long_streams(real_data):
    clinc, options = real_data / "text/clinc150/data_full.json", {"intents": 5, "rows": 2}
    tasks = [rows(f"{clinc}#val", format="clinc", options=options | {"task": task}) for task in (1, 30)]
    assert len({row.answer for task in tasks for row in task}) == 10 == len(tasks[0])
    assert len(rows(real_data / "text/superni/tasks", format="superni", options={"task": 120})) == 300
    articles = real_data / "text/fictional_knowledge/fictional_knowledge.json"
    assert len(rows(f"{articles}#mem", format="fictional-knowledge", options={"articles": 2})) == 10
    assert len(rows(real_data / "text/taskmaster/train.jsonl")) == 500


def test_clinc_spoils_only_its_training_rows(tmp_path):
    pairs = [[f"{intent} {number}", intent] for intent in "abc" for number in range(10)]
    (path := tmp_path / "data_full.json").write_text(json.dumps({"train": pairs, "test": pairs}))
    options = {"mislabelled": 20, "copies": 3}
    train, test = (rows(f"{path}#{part}", format="clinc", options=options) for part in ("train", "test"))
    assert (len(train), len({row.prompt for row in train}), len(test)) == (42, 30, 30)
    assert [sum(row.answer != row.prompt[0] for row in some) for some in (train[:30], test)] == [6, 0]
