"""Ollama's Modelfile. Ollama runs no Jinja, so its Go template is put together from trial conversations."""

import json
import re
from collections.abc import Sequence

from parsp_mm.data.conversations import Turn
from parsp_mm.model.prompts import Prompter
from parsp_mm.model.templates import RESULT, SCHEMA, ChatTemplate, Tools, calling

SLOT = "PARSPSLOT"
SYSTEM, USER, ASSISTANT = ({"role": role, "content": SLOT} for role in ("system", "user", "assistant"))
TOOL = RESULT | {"content": SLOT}
DECLARED = {"type": "function", "function": {"name": "f", "description": "?", "parameters": SCHEMA}}
ARGUMENTS = {"a": 1}


def modelfile(prompter: Prompter, weights: str) -> str:
    template = ChatTemplate(
        prompter.tokenizer, prompter.served_template, type(prompter.settings)(), "", in_parts=prompter.takes_parts
    )
    # Ollama adds the start token itself, if the tokenizer does.
    start = prompter.decode(list(prompter.start_tokens))
    lines = [f"FROM ./{weights}", f'TEMPLATE """{_go_template(template, start)}"""']
    # What cannot be quoted here is in the template too.
    if (system := prompter.settings.system) and '"""' not in f'{system}""':
        lines.append(f'SYSTEM """{system}"""')
    lines += [f'PARAMETER stop "{prompter.decode([token])}"' for token in prompter.stop_tokens]
    lines += [
        "PARAMETER temperature 0",
        "PARAMETER repeat_penalty 1",
        f"PARAMETER num_ctx {max(4096, 2 * prompter.limit)}",
    ]
    return "\n".join(lines) + "\n"


def _go_template(template: ChatTemplate, start: str) -> str:
    def around(*turns: Turn, tools: Tools = ()) -> list[str]:
        return template.trial(*turns, tools=tools, asking=True).removeprefix(start).split(SLOT)

    def heading(tools: Tools) -> str:
        *before, _ = around(SYSTEM, USER, tools=tools)
        with_system, without = "{{ .System }}".join(map(_text, before)), _text(around(USER, tools=tools)[0])
        return _if(".System", with_system, without)

    *_, to_assistant, to_user, to_answer = around(USER, ASSISTANT, USER)
    # What stands between one role's text and the next one's.
    gaps, endings = {("user", "assistant"): to_assistant, ("assistant", "user"): to_user}, {"user": to_answer}
    opening, calls = heading(()), ""
    if found := _tool_parts(
        template, heading((DECLARED, DECLARED)), around(USER, _calls(2), TOOL, TOOL, ASSISTANT, USER), to_assistant
    ):
        listing, calls, (to_tool, between_tools, from_tool) = found
        opening = _if(".Tools", listing, opening)
        gaps |= {("assistant", "tool"): to_tool, ("tool", "tool"): between_tools, ("tool", "assistant"): from_tool}
        endings["tool"] = around(USER, _calls(1), TOOL)[-1]
    between = "".join(_if(f'and (eq $last "{a}") (eq .Role "{b}")', _text(text)) for (a, b), text in gaps.items())
    ending = "".join(_if(f'eq $last "{last}"', _text(text)) for last, text in endings.items())
    turn = _if('ne .Role "system"', between + "{{ .Content }}" + calls + "{{ $last = .Role }}")
    return opening + '{{ $last := "" }}{{ range .Messages }}' + turn + "{{ end }}" + ending


def _tool_parts(
    template: ChatTemplate, heading: str, around: Sequence[str], to_assistant: str
) -> tuple[str, str, Sequence[str]] | None:
    """None, unless the template writes tools and arguments as JSON, which is all that Ollama can."""
    listed = heading.split(_text(json.dumps(DECLARED)))
    if len(listed) != 5 or len(around) != 8 or not around[1].startswith(to_assistant):
        return None
    each = _each("$tool := .Tools", "{{ json $tool }}", listed[1])
    before_name, (to_arguments, _, between), (_, _, after) = (
        around[1].removeprefix(to_assistant),
        *(text.partition(json.dumps(ARGUMENTS)) for text in around[2:4]),
    )
    if not (between.endswith(before_name) and after):
        return None
    closing = between.removesuffix(before_name).rstrip()
    gap = _text(between.removesuffix(before_name).removeprefix(closing))
    call = "{{ .Function.Name }}" + _text(to_arguments) + "{{ .Function.Arguments }}" + _text(closing)
    # Ollama knows a call by the first text in this block.
    calls = _if(".ToolCalls", _text(before_name) + _each("$call := .ToolCalls", call, gap + _text(before_name)))
    return listed[0] + each + listed[2] + each + listed[4], calls, (after.removeprefix(closing), *around[4:6])


def _calls(count: int) -> Turn:
    turn = calling(SLOT, **ARGUMENTS)
    return turn | {"tool_calls": turn["tool_calls"] * count}


def _if(condition: str, then: str, otherwise: str = "") -> str:
    return "{{ if " + condition + " }}" + then + ("{{ else }}" + otherwise if otherwise else "") + "{{ end }}"


def _each(declaration: str, body: str, gap: str) -> str:
    return "{{ range $at, " + declaration + " }}" + _if("$at", gap) + body + "{{ end }}"


def _text(text: str) -> str:
    """Whatever Go or the Modelfile would take for its own goes into a quoted string."""
    return re.sub(r'\{(?=\{|$)|"(?="")', lambda found: f'{{{{ "\\x{ord(found[0]):x}" }}}}', text)
