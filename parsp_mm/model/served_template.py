"""A run's chat template with its settings written in. The run uses this text, and so does its export."""

import json
import re
from collections.abc import Mapping
from datetime import date
from typing import Any

from parsp_mm.errors import ParspError, require

TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
SYSTEM_TURN = """\
{%- if messages[0]['role'] not in ['system', 'developer'] %}
{%- set messages = [{'role': 'system', 'content': CONTENT}] + messages %}
{%- endif %}
"""
SYSTEM_INTO_FIRST_TURN = """\
{%- if messages[0]['role'] in ['system', 'developer'] and messages|length > 1 %}
{%- set parsp_head, parsp_body = messages[0]['content'], messages[1]['content'] %}
{%- set parsp_head = (parsp_head if parsp_head is string else parsp_head[0]['text']) + '\\n\\n' %}
{%- if parsp_body is string %}
{%- set parsp_body = parsp_head + parsp_body %}
{%- elif parsp_body[0]['type'] == 'text' %}
{%- set parsp_body = [{'type': 'text', 'text': parsp_head + parsp_body[0]['text']}] + parsp_body[1:] %}
{%- else %}
{%- set parsp_body = [{'type': 'text', 'text': parsp_head}] + parsp_body %}
{%- endif %}
{%- set messages = [{'role': messages[1]['role'], 'content': parsp_body}] + messages[2:] %}
{%- endif %}
"""
# Some servers give a tool that has no description an empty one, which would show in the tool's JSON.
TOOLS_AS_GIVEN = """\
{%- if tools is defined and tools %}
{%- set parsp = namespace(tools=[]) %}
{%- for tool in tools %}
{%- set inner = tool['function'] if 'function' in tool else {} %}
{%- if 'description' in inner and 'parameters' in inner and not inner['description'] %}
{%- set inner = {'name': inner['name'], 'parameters': inner['parameters']} %}
{%- set parsp.tools = parsp.tools + [{'type': 'function', 'function': inner}] %}
{%- else %}
{%- set parsp.tools = parsp.tools + [tool] %}
{%- endif %}
{%- endfor %}
{%- set tools = parsp.tools %}
{%- endif %}
"""
WITHOUT_TEMPLATE = (
    "{% for turn in messages %}{% if turn['role'] == 'assistant' %}{{ '\\nAnswer: ' + turn['content'] + eos_token }}"
    "{% else %}{{ ('' if loop.first else '\\n\\n') + turn['content'] }}{% endif %}{% endfor %}"
    "{{ '\\nAnswer:' if add_generation_prompt else '' }}"
)
"""How a model without a template is asked."""


def with_options(source: str, options: Mapping[str, Any], day: str) -> str:
    """They overrule a request's, since some servers send values of their own unasked."""
    source = TODAY.sub(lambda found: _literal(date.fromisoformat(day).strftime(found[2])), source)
    for name in options:
        require(name.isidentifier(), f"template_options: no template can have a variable named '{name}'")
        # An export that serves as a base has its own.
        source = re.sub(rf"(?m)^{{%- set {name} = .* %}}{{# the run's #}}\n", "", source)
    lines = (f"{{%- set {name} = {_literal(value)} %}}{{# the run's #}}\n" for name, value in options.items())
    return "".join(lines) + source


def with_system(source: str, system: str | None, *, in_parts: bool = False, has_role: bool = True) -> str:
    content = [{"type": "text", "text": system}] if in_parts else system
    added = "" if system is None else SYSTEM_TURN.replace("CONTENT", _literal(content))
    return added + ("" if has_role else SYSTEM_INTO_FIRST_TURN) + source


def with_opening(source: str, opening: str) -> str:
    if not opening:
        return source
    return source.removesuffix("\n") + f"{{{{ {_literal(opening)} if add_generation_prompt else '' }}}}"


def for_plain_prompts(start: str, system: str | None, opening: str) -> str:
    """`start`: what the tokenizer puts before any text, and leaves out for a template."""
    return with_system(with_opening(f"{{{{ {_literal(start)} }}}}{WITHOUT_TEMPLATE}", opening), system)


def _literal(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(inner)}" for key, inner in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    if not isinstance(value, str | int | float | None):
        raise ParspError(f"template_options takes text, numbers, lists and mappings, not {value!r}")
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
