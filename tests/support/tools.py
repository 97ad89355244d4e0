"""Tools, and small chat templates that write calls as the real families do."""

import json

SMALL = {"layers": 1, "hidden": 32, "inner": 32, "heads": 1, "kv_heads": 1}  # calls take many steps

HERMES_TEMPLATE = """\
{% for tool in tools or [] %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}
{% for message in messages %}
{{ '<|im_start|>' + message.role + '\\n' -}}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{ message.content -}}
{% for call in message.tool_calls %}
<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
<|im_start|>assistant
{% if enable_thinking is true %}<think>{% elif enable_thinking is false %}<think></think>{% endif %}"""

LLAMA_TEMPLATE = """\
{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{% for message in messages %}
{{ '<|im_start|>' + message.role + '\\n' -}}
{% if message.tool_calls %}
{% if message.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}
{% set function = message.tool_calls[0].function %}
{"name": "{{ function.name }}", "parameters": {{ function.arguments | tojson }}}
{%- else %}{{ message.content }}{% endif %}<|im_end|>
{% endfor %}
<|im_start|>assistant
"""


XML_TEMPLATE = """\
{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{% for message in messages %}
{{ '<|im_start|>' + message.role + '\\n' + message.content -}}
{% for call in message.tool_calls %}
<tool_call>
<function={{ call.function.name }}>
{% for key, value in call.function.arguments.items() %}
<parameter={{ key }}>
{{ value if value is string else value | tojson }}
</parameter>
{% endfor %}
</function>
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
<|im_start|>assistant
"""


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def tagged(name, **arguments):
    return (
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    )


def in_xml(name, /, **texts):
    written = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{written}</function>\n</tool_call>"


WEATHER = tool("weather", closed(city={"type": "string", "maxLength": 8}), strict=True)
FORECAST = tool("weather_forecast", closed(days={"type": "integer", "minimum": 1, "maximum": 7}), strict=True)
WRITE = tool("write_file", closed(text={"type": "string"}), strict=True)
