"""`--chat-template tools`: adds tool calling to a chat template that lacks it.

The result is plain Jinja that rewrites the messages before the original template reads them. It is saved
with the model, and works in any library. The call syntax is that of Hermes and Qwen, which servers parse.
"""

import datetime
from typing import Any, NamedTuple

from preferent.text.data.escaping_tokenizer import get_affixes
from preferent.text.data.template import (
    CONTENT_PROBE,
    PROBE_USER_MESSAGE,
    ChatTemplate,
    TemplateInputs,
    make_call_message,
    make_plain_template,
    make_tool_call,
)

TOOL_TEMPLATE_OPTION = "tools"

_DEFINITION_PROBE, _RESULT_PROBE = "zqdefinition0qz", "zqresult0qz"
_PREAMBLE = r"""{%- set rewritten = namespace(messages=[], results=[], tools=tools) %}
{%- for message in messages %}
    {%- set added = namespace(before="", after="") %}
    {%- if loop.first and rewritten.tools %}
        {%- set definitions = "<tools>\n" ~ rewritten.tools | map("tojson") | join("\n") ~ "\n</tools>" %}
        {%- if adds_calls %}
            {%- set definitions = definitions ~ "\nTo call a tool, write:\n<tool_call>\n"
                ~ '{"name": NAME, "arguments": {KEY: VALUE}}' ~ "\n</tool_call>" %}
        {%- endif %}
        {%- if message.role == "system" %}
            {%- set added.after = "\n\n" ~ definitions %}
        {%- else %}
            {%- set added.before = definitions ~ "\n\n" %}
        {%- endif %}
    {%- endif %}
    {%- for call in (message.tool_calls if adds_calls and message.tool_calls else []) %}
        {%- set function = call.function or call %}
        {%- set added.after = added.after ~ ("\n" if message.content or not loop.first else "")
            ~ '<tool_call>\n{"name": ' ~ function.name | tojson ~ ', "arguments": '
            ~ (function.arguments if function.arguments is string else function.arguments | tojson)
            ~ "}\n</tool_call>" %}
    {%- endfor %}
    {%- set is_result = adds_calls and message.role == "tool" %}
    {%- if is_result %}
        {%- set added.before = ("\n" if rewritten.results else "") ~ "<tool_response>\n" %}
        {%- set added.after = "\n</tool_response>" %}
    {%- endif %}
    {%- if message.content is string or not message.content %}
        {%- set content = added.before ~ (message.content or "") ~ added.after %}
    {%- else %}
        {%- set content = ([{"type": "text", "text": added.before}] if added.before else []) + message.content
            + ([{"type": "text", "text": added.after}] if added.after else []) %}
    {%- endif %}
    {%- if is_result %}
        {%- set rewritten.results = rewritten.results + content if rewritten.results else content %}
        {%- if loop.last or loop.nextitem.role != "tool" %}
            {%- set user_message = dict(role="user", content=rewritten.results) %}
            {%- set rewritten.messages = rewritten.messages + [user_message] %}
            {%- set rewritten.results = [] %}
        {%- endif %}
    {%- else %}
        {%- set fields = message | items | rejectattr("0", "eq", adds_calls and "tool_calls") | list %}
        {%- set rewritten.messages = rewritten.messages + [dict(fields, content=content)] %}
    {%- endif %}
{%- endfor %}
{%- set messages = rewritten.messages %}
{%- set tools = none %}
"""


class ToolSupport(NamedTuple):
    renders_definitions: bool
    renders_calls: bool  # And their results


def probe_tool_support(template: ChatTemplate) -> ToolSupport:
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
    function = {"name": _DEFINITION_PROBE, "description": "A probe.", "parameters": parameters}
    inputs = TemplateInputs([{"type": "function", "function": function}])
    messages = [
        PROBE_USER_MESSAGE,
        make_call_message([make_tool_call("probe", {"key": CONTENT_PROBE}, "call00000")]),
        {"role": "tool", "name": "probe", "tool_call_id": "call00000", "content": _RESULT_PROBE},
    ]
    episode = template.probe(messages, inputs, add_generation_prompt=True)
    prompt = template.probe(messages[:1], inputs, add_generation_prompt=True)
    return ToolSupport(_DEFINITION_PROBE in prompt, CONTENT_PROBE in episode and _RESULT_PROBE in episode)


def add_tool_support(tokenizer: Any) -> str | dict[str, str]:
    """Return the tokenizer's chat template, extended by the parts of tool calling that it lacks."""
    source = tokenizer.chat_template or make_plain_template(True, *get_affixes(tokenizer))
    support = probe_tool_support(ChatTemplate(tokenizer, source, {}, datetime.date.today()))
    if all(support) and tokenizer.chat_template:
        return source
    adds_calls = not (support.renders_calls and tokenizer.chat_template)
    default_source = source["default"] if isinstance(source, dict) else source
    return f"{{%- set adds_calls = {adds_calls} %}}\n{_PREAMBLE}{default_source}"
