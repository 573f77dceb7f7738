"""Whether a run scores through llama-server's chat endpoint as it did itself, at 16 bits and at 4.

`python -m benchmarks.serving [DIALOGUES]` needs llama.cpp's programs on PATH, and its converter as `--gguf` does.
"""

import json
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from types import NoneType
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import torch

from parsp_mm import Example, Learner, Prediction, Task, registry
from parsp_mm.data.conversations import Turn, answer_of, calls_of, checked_turns
from parsp_mm.errors import ParspError, require
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.templates import changed_call

from .harness import Figures, Results, clinc, data, show

MODEL = "ibm-granite/granite-4.0-350m"
WEIGHTS, FOUR_BITS = "model.gguf", "Q4_K_M"
LIMIT = 160
JSON_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    NoneType: "null",
}
# Written for this benchmark, and model-labelled: a request, and the call that answers it.
UNTAUGHT: list[tuple[str, str, dict[str, Any]]] = [
    ("What is the weather in Oslo?", "get_weather", {"city": "Oslo"}),
    ("Set a timer for 12 minutes.", "set_timer", {"minutes": 12}),
    ("What is the share price of NVDA?", "get_share_price", {"ticker": "NVDA"}),
    ("Convert 40 USD to EUR.", "convert_currency", {"amount": 40, "source": "USD", "target": "EUR"}),
    ("Where is parcel 88231?", "track_parcel", {"number": 88231}),
    ("Is it raining in Lima?", "get_weather", {"city": "Lima"}),
    ("Remind me in 45 minutes.", "set_timer", {"minutes": 45}),
    ("How is AAPL trading today?", "get_share_price", {"ticker": "AAPL"}),
    ("How many JPY do I get for 250 GBP?", "convert_currency", {"amount": 250, "source": "GBP", "target": "JPY"}),
    ("Has parcel 10472 been delivered?", "track_parcel", {"number": 10472}),
]


def through_llama_server(dialogues: int = 48) -> Results:
    """It trains on that many dialogues and tests on half as many. The other tasks shrink with it, from 48 down."""
    registry.converters.get("gguf")()
    for program in ("llama-server", "llama-quantize"):
        require(bool(shutil.which(program)), f"this benchmark needs llama.cpp's {program} on PATH")
    train, test = (Task(split, data(f"text/taskmaster/{split}.jsonl")).rows("train") for split in ("train", "test"))
    tools = _typed_tools(train)
    train, test = ([replace(row, tools=tools) for row in rows] for rows in (train, test))
    limits: Figures = {"max_train_rows": dialogues, "max_test_rows": max(1, dialogues // 2), "max_new_tokens": LIMIT}
    tasks = [Task("coffee orders", train, test, metric="tool-calls", **limits)]
    for task in map(clinc, (1, 2)):
        options = {**task.options, "rows": min(24, dialogues)}
        tasks.append(replace(task, options=options, max_test_rows=min(48, 4 * dialogues)))
    untaught = _untaught_calls(2 * dialogues)
    learner = Learner.from_pretrained(MODEL, training={"batch_size": 2})
    yield {"model": "base", untaught.name: learner.evaluate(untaught)}
    for task in tasks:
        scores = learner.learn(task)
    yield {"model": "run", **scores, untaught.name: learner.evaluate(untaught)}
    with TemporaryDirectory() as name:
        learner.export(folder := Path(name, "export"), gguf=True)
        subprocess.run(
            ["llama-quantize", folder / WEIGHTS, folder / FOUR_BITS, FOUR_BITS], check=True, capture_output=True
        )
        for kind, file in (("f16", WEIGHTS), (FOUR_BITS, FOUR_BITS)):
            with _server(folder / file) as address:
                yield {"model": kind, **_served_scores(address, learner._course.backbone, [*tasks, untaught])}


def _typed_tools(rows: Sequence[Example]) -> list[Figures]:
    """The dialogues' tools give no types, and llama-server's grammar would make an object of every argument."""
    kinds: dict[str, dict[str, set[str]]] = {tool["function"]["name"]: {} for tool in rows[0].tools}
    for call in (call for row in rows for turn in row.messages for call in calls_of(turn)):
        for key, value in call["arguments"].items():
            kinds[call["name"]].setdefault(key, set()).add(JSON_TYPES[type(value)])
    return [_tool(name, {key: sorted(some) for key, some in own.items()}) for name, own in kinds.items()]


def _tool(name: str, kinds: Mapping[str, Sequence[str]]) -> Figures:
    properties = {key: {"type": some[0] if len(some) == 1 else some} for key, some in kinds.items()}
    function = {
        "name": name,
        "description": name.replace("_", " "),
        "parameters": {"type": "object", "properties": properties},
    }
    return {"type": "function", "function": function}


def _untaught_calls(count: int) -> Task:
    tools, rows = {}, []
    for _, name, arguments in UNTAUGHT:
        tools[name] = _tool(name, {key: [JSON_TYPES[type(value)]] for key, value in arguments.items()})
    for request, name, arguments in UNTAUGHT[:count]:
        call = {"role": "assistant", "content": "", "tool_calls": [{"name": name, "arguments": arguments}]}
        rows.append(Example(messages=[{"role": "user", "content": request}, call], tools=list(tools.values())))
    return Task("untaught calls", test=rows, metric="tool-calls", max_new_tokens=LIMIT)


def _served_scores(address: str, backbone: Backbone, tasks: Sequence[Task]) -> Figures:
    scores, is_as_long = {}, []
    for task in tasks:
        metric, found = registry.metrics.get(task.metric)(), []
        for question in task.questions:
            turns = list(map(_as_openai_has_it, backbone.prompter.request(backbone.worded(question))))
            request = {"messages": turns, "temperature": 0, "max_tokens": LIMIT}
            reply = _post(
                f"{address}/v1/chat/completions", request | ({"tools": question.tools} if question.tools else {})
            )
            is_as_long.append(reply["usage"]["prompt_tokens"] == len(backbone.encode(question).prompt))
            found.append(metric.score(question, Prediction(text=_text_of(reply["choices"][0]["message"]))))
        scores[task.name] = fmean(found)
    return scores | {"rows": len(is_as_long), "prompts of the run's length": sum(is_as_long)}


def _as_openai_has_it(turn: Turn) -> Turn:
    calls = [
        changed_call(call, arguments=json.dumps(call["function"]["arguments"])) for call in turn.get("tool_calls", ())
    ]
    return turn | ({"tool_calls": calls} if calls else {})


def _text_of(message: Turn) -> str:
    try:
        return answer_of(checked_turns([message])[0])
    except ParspError:
        return "a broken tool call."


def _post(address: str, body: Any = None) -> Any:
    request = Request(address, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request) as response:
        return json.load(response)


@contextmanager
def _server(weights: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --jinja --parallel 1 --ctx-size 4096 --threads {torch.get_num_threads()}"
    with subprocess.Popen(["llama-server", "-m", weights, *options.split()], stderr=subprocess.DEVNULL) as process:
        try:
            while not _is_ready(address := f"http://127.0.0.1:{port}"):
                require(process.poll() is None, f"llama-server cannot load {weights.name}")
                time.sleep(0.5)
            yield address
        finally:
            process.terminate()


def _is_ready(address: str) -> bool:
    with suppress(OSError):
        return bool(_post(f"{address}/health")["status"] == "ok")
    return False


if __name__ == "__main__":
    for figures in through_llama_server(*map(int, sys.argv[1:])):
        show("serving", figures)
