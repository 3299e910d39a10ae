from array import array

import pytest
from jinja2 import Template
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest

from coda_sglang.engine.frontend import prefixes, template
from tests.support.tiny_model import STRICT_TEMPLATE

PLAIN = "{% for m in messages %}{{ m.role }}{{ m.reasoning_content }}{{ m.content }}{% endfor %}>"
THOUGHTS = "{{ m.reasoning_content }}"
TEMPLATES = {
    "it only appends": (PLAIN, False, None),
    "it never shows reasoning": (PLAIN.replace(THOUGHTS, ""), False, None),
    "it has a switch that is off": (STRICT_TEMPLATE, True, {"keep_thoughts": True}),
    "it has a switch that is on": (
        STRICT_TEMPLATE.replace("keep_thoughts", "trims is false"),
        True,
        {"trims": False},
    ),
    "its only switch hides all reasoning": (
        STRICT_TEMPLATE.replace("keep_thoughts", "0"),
        True,
        None,
    ),
    "it keeps the last reasoning alone": (
        PLAIN.replace(THOUGHTS, "{{ m.reasoning_content if loop.revindex < 3 }}"),
        True,
        None,
    ),
}


@pytest.mark.parametrize(("source", "rewrites", "switch"), TEMPLATES.values(), ids=TEMPLATES)
def test_a_template_is_judged_by_rendering_it(caplog, source, rewrites, switch):
    compiled = Template(source)

    def render(messages, switch):
        return array("q", map(ord, compiled.render(messages=messages, **switch)))

    assert template.examine(render, source) == {"rewrites_history": rewrites, "switch": switch}
    assert ("rewrites" in caplog.text, "what the model sees" in caplog.text) == (
        rewrites,
        bool(switch),
    )


NOTE = "<system>late</system>"
CONVERSATIONS = {
    "after a tool": ("system:a tool:b developer:late", ["system:a", f"tool:b\n\n{NOTE}"]),
    "after a reply": ("assistant:b system:late user:c", ["assistant:b", f"user:{NOTE}", "user:c"]),
    "several at the top": ("system:a developer:b user:c", ["system:a\n\nb", "user:c"]),
    "nothing late": ("developer:a user:c", ["developer:a", "user:c"]),
}


@pytest.mark.parametrize(("sent", "expected"), CONVERSATIONS.values(), ids=CONVERSATIONS)
def test_a_late_instruction_stays_where_it_is(sent, expected):
    messages = [dict(zip(("role", "content"), m.split(":"), strict=True)) for m in sent.split()]
    request = ChatCompletionRequest(model="any", messages=messages)
    placed = prefixes.with_late_instructions_in_place(request.messages)
    assert [f"{message.role}:{message.content}" for message in placed] == expected
