from array import array

import pytest
from jinja2 import Template

from coda_sglang.engine.frontend import template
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
