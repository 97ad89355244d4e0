"""Messages, and a small template that is as particular as Bonsai 2's."""

PARTICULAR_TEMPLATE = """\
{% set effort = reasoning_effort | default('xhigh') %}
{% if effort not in ('xhigh', 'medium', 'low') %}{{ raise_exception('no such effort') }}{% endif %}
{% if not messages | selectattr('role', 'eq', 'user') | list %}{{ raise_exception('no user') }}{% endif %}
{{ '[' + effort + ']' }}{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{% for m in messages %}
{% if m.role not in ('user', 'assistant', 'tool') and (m.role != 'system' or not loop.first) %}
{{ raise_exception('unexpected ' + m.role) }}
{% endif %}
{{ '<|im_start|>' + m.role + '\\n' -}}
{% if m.role == 'assistant' %}
{{ '<think>\\n' + m.reasoning_content | default('') | trim + '\\n</think>\\n\\n' -}}
{% endif %}{{ m.content | trim -}}
{% for call in m.tool_calls %}
{{ '<tool_call>\\n<function=' + call.function.name + '>\\n' -}}
{% for key, value in call.function.arguments | items %}
{{ '<parameter=' + key + '>\\n' + (value if value is string else value | tojson) + '\\n</parameter>\\n' -}}
{% endfor %}
{{ '</function>\\n</tool_call>' -}}
{% endfor %}<|im_end|>
{% endfor %}
{{ '<|im_start|>assistant\\n<think>\\n' + ('\\n</think>\\n\\n' if enable_thinking is false else '') }}"""


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def chat(*turns):
    """Each turn is a role and its text, as in "user:Hello"."""
    return [said(*turn.split(":", 1)) for turn in turns]


def calls(*ids, name="f", arguments="{}", content=None):
    made = [{"id": id, "type": "function", "function": {"name": name, "arguments": arguments}} for id in ids]
    return said("assistant", content, tool_calls=made)


def result(id, content):
    return said("tool", content, tool_call_id=id)
