"""Every way of writing turns and tools, translated into those that chat templates take."""

from typing import Any

from parsp_mm import ParspError
from parsp_mm.data.conversations import MEDIA, ROLES, Turn, check_depth
from parsp_mm.errors import naming, require, unknown

from .cells import json_text, structured, truth_in, weight_in, whole_text, without_nulls
from .layouts import snake_case
from .leftovers import Fields, Leftovers
from .parts import CALL_ID, KIND_OF, Part, is_parts, part_from, parts_from, present
from .records import with_numbers

CALLERS = ("function_call", "tool_call")
ROLE_OF = {
    **{role: role for role in ROLES},
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "bot", "model", "ai", "chatgpt", "chatbot", *CALLERS], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "tool_response", "ipython"], "tool"),
}
ROLE = ("role", "from", "speaker")
CONTENT = ("content", "value", "text", "parts", "message", "refusal")
REASONING = ("reasoning_content", "thinking", "reasoning")
CALLS = ("tool_calls", "function_call")
WEIGHT = ("weight", "train", "loss", "loss_weight", "loss_mask", "trainable", "training")


def is_turns(value: Any) -> bool:
    """One turn, or a list of them; and not an answer in JSON that has a key of the same name."""
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    fields = Fields(first)
    if (role := fields.take(*ROLE)) is None:
        return fields.take("type") in ("function_call", "reasoning")
    return snake_case(str(role)) in ROLE_OF and any(name in fields.left for name in (*CONTENT, *CALLS))


def turns_from(field: str, value: Any, leftovers: Leftovers) -> list[Turn]:
    given = structured(field, value) or []
    require(isinstance(given, list | dict), f"the {field} must be a list of turns")
    turns: list[Turn] = []
    for number, one in enumerate(given if isinstance(given, list) else [given], start=1):
        with naming(f"turn {number}" if field == "messages" else f"turn {number} of the {field}"):
            for turn in _turns(one, leftovers):
                turns += [_joined(turns.pop(), turn) if turns and _continues(turns[-1], turn) else turn]
    return turns


def content_from(value: Any, leftovers: Leftovers) -> list[Part]:
    """Of a system prompt that is given apart from the turns."""
    given = {"role": "system", **(value if isinstance(value, dict) else {"content": value})}
    return [part for turn in _turns(given, leftovers) for part in turn["content"]]


def _turns(given: Any, leftovers: Leftovers) -> list[Turn]:
    """What the file has as one entry: a turn, a question with its answer, or an item such as a call."""
    if isinstance(given, list | tuple) and len(given) == 2:
        given = {"user": given[0], "assistant": given[1]}
    require(isinstance(given, dict), "a turn needs a role and a content")
    kind = snake_case(str(given.get("type")))
    if not any(name in Fields(given).left for name in ROLE) and KIND_OF.get(kind) in ("call", "result", "reasoning"):
        given = {"role": "assistant", "content": [given]}
    with leftovers.within(given, "it") as fields:
        if (role := fields.take(*ROLE, default=kind if kind in ROLE_OF else None)) is not None:
            return _turn(snake_case(str(role)), fields, leftovers)
        if "parts" in fields.left:
            return _turn("user", fields, leftovers)
        spoken = [{"role": name, "content": fields.take(name)} for name in list(fields.left) if name in ROLE_OF]
        require(bool(spoken), f"it has no role; its fields are {', '.join(map(str, given))}")
        # A table may have sorted the keys.
        spoken.sort(key=lambda turn: ROLES.index(ROLE_OF[turn["role"]]))
        return [turn for one in spoken for turn in _turns(one, leftovers)]


def _turn(role: str, fields: Fields, leftovers: Leftovers) -> list[Turn]:
    """A tool's results may be parts of another's turn, and each becomes a turn of its own."""
    if role not in ROLE_OF:
        raise ParspError(unknown("role", role, ROLES))
    content, calls = fields.take(*CONTENT, default=""), fields.take(*CALLS)
    if role in CALLERS and not calls:
        content, calls = "", content
    role = ROLE_OF[role]
    is_data = role == "tool" or (role == "assistant" and isinstance(content, dict))
    parts = parts_from(json_text(content) if is_data and not is_parts(content) else content, leftovers)
    if calls := structured("tool calls", calls):
        calls = [structured("tool calls", call) for call in (calls if isinstance(calls, list) else [calls])]
        require(all(isinstance(call, dict) for call in calls), "a tool call needs a name")
        parts += [part_from({**call, "type": "tool_call"}, leftovers) for call in calls]
    if (reasoning := fields.take(*REASONING)) is not None:
        require(isinstance(reasoning, str), "the reasoning must be text")
        parts.insert(0, {"type": "reasoning", "text": whole_text("reasoning", reasoning)})
    results, thoughts, calls = (
        [one for one in parts if one["type"] == kind] for kind in ("result", "reasoning", "call")
    )
    require(role == "assistant" or not calls, f"only the assistant makes calls, and this is the {role}'s turn")
    said = [part for part in parts if part["type"] in ("text", *MEDIA)]
    weight = 0 if truth_in(fields.take("masked")) else weight_in(fields.take(*WEIGHT))
    turn = {
        "role": role,
        "content": said,
        "reasoning_content": "\n\n".join(filter(None, (one["text"] for one in thoughts))) if thoughts else None,
        "tool_calls": [one["call"] for one in calls] or None,
        "tool_call_id": fields.take(*CALL_ID),
        "name": fields.take("name"),
        "weight": weight,
    }
    own = [] if results and not (said or calls or thoughts) else [turn]
    return [present(one) for one in (*(result["turn"] for result in results), *own)]


def _continues(earlier: Turn, later: Turn) -> bool:
    """A reply's reasoning, text and calls may each be written as a turn."""
    is_same = earlier["role"] == later["role"] == "assistant" and earlier.get("weight", 1) == later.get("weight", 1)
    return is_same and not (earlier["content"] and later["content"])


def _joined(earlier: Turn, later: Turn) -> Turn:
    lists = {key: [*earlier[key], *later[key]] for key in ("content", "tool_calls") if key in earlier and key in later}
    thoughts = [turn["reasoning_content"] for turn in (earlier, later) if turn.get("reasoning_content")]
    return earlier | later | lists | ({"reasoning_content": "\n\n".join(thoughts)} if thoughts else {})


def tools_from(value: Any) -> list[dict[str, Any]]:
    """Each as OpenAI's chat completions have it."""
    given = structured("tools", value) or []
    tools = []
    for entry in (structured("tools", tool) for tool in (given if isinstance(given, list) else [given])):
        require(isinstance(entry, dict), "each tool must be a JSON schema")
        check_depth(entry, "a tool's parameters")
        entry = without_nulls(with_numbers(entry))
        if declared := Fields(entry).take("function_declarations"):
            tools += tools_from(declared)
            continue
        function = {
            "parameters" if snake_case(key) in ("input_schema", "parameters_json_schema") else key: inner
            for key, inner in entry.items()
            if key not in ("type", "cache_control")
        }
        tools.append(entry if "function" in entry else {"type": "function", "function": function})
        is_named = isinstance(tools[-1]["function"], dict) and "name" in tools[-1]["function"]
        require(is_named, f"the tool {json_text(entry)[:60]} is no function with a name")
    return tools
