"""Give a text model's tokenizer and chat template a place for a clip."""

from typing import Any

MARKER = "<|audio|>"
# Turns lists of parts back into the strings that the model's own template expects.
FLATTEN = (
    "{%- set flat = namespace(turns=[]) %}{% for turn in messages %}{% set text %}"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{{ '" + MARKER + "' if part.type == 'audio' else part.text }}{% endfor %}{% endif %}{% endset %}"
    "{% set flat.turns = flat.turns + [{'role': turn.role, 'content': text}] %}{% endfor %}"
    "{% set messages = flat.turns %}"
)
WITHOUT_TEMPLATE = (
    "{% for turn in messages %}{{ 'Answer: ' + turn.content + eos_token if turn.role == 'assistant' "
    "else turn.content + '\\n' }}{% endfor %}{{ 'Answer:' if add_generation_prompt }}"
)


def mark_audio(tokenizer: Any) -> str:
    """Add the marker, which is never embedded, and return the chat template that writes it."""
    tokenizer.add_tokens([MARKER], special_tokens=True)
    return FLATTEN + (str(tokenizer.get_chat_template()) if tokenizer.chat_template else WITHOUT_TEMPLATE)
