"""A template that drops a loop's reasoning at a user's message, as most do, and the steps of a loop to give it."""

from .prompts import past_call
from .samples import HELLO

FORGETFUL = """
{%- if tools %}<|tools|>{{ tools | tojson }}{% endif -%}
{%- set last = namespace(user=0) -%}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor -%}
{%- for m in messages -%}
    {%- if m.role == 'system' and not loop.first %}{{ raise_exception('System text comes first.') }}{% endif -%}
    <|{{ m.role }}|>
    {%- if m.reasoning_content and loop.index0 > last.user %}<think>{{ m.reasoning_content }}</think>{% endif -%}
    {%- if m.content is string %}{{ m.content }}{% else -%}
        {%- for part in m.content -%}
            {{ part.text if part.type == 'text' else '<|image|>' if m.role == 'user' }}
        {%- endfor -%}
    {%- endif -%}
    {%- for call in m.tool_calls %}<tool_call>{{ '\\n' ~ (call.function | tojson) ~ '\\n' }}</tool_call>{% endfor -%}
    <|stop|>
{%- endfor -%}
{%- if add_generation_prompt -%}
    <|assistant|><think>{% if enable_thinking is false %}</think>{% endif %}
{%- endif -%}
"""


def step(number, text="", thinks=True):
    """A reply with one call, and its result."""
    call = past_call(f"abcdefgh{number}", "weather", city=f"City{number}")
    reply = {"role": "assistant", "content": text, "tool_calls": [call]}
    if thinks:
        reply["reasoning_content"] = f"Thought{number}."
    return [reply, {"role": "tool", "tool_call_id": call["id"], "content": f"Result{number}."}]


RUNNING = [*HELLO, *step(0), *step(1)]
