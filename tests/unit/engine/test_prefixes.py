"""What --coda-keep-prefixes does to a list of messages."""

import pytest
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest

from coda_sglang.engine.frontend.prefixes import (
    with_late_instructions_in_place,
    without_billing_line,
)

BILLING = "x-anthropic-billing-header: cc_version=2.1.0.a1b; cc_entrypoint=cli; cch=0f3a1;"
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def text(words):
    return {"type": "text", "text": words}


def changed(change, *pairs):
    """Each pair is a role and a content. A part comes back as its text, or else as its type."""
    sent = [{"role": role, "content": content, "tool_call_id": "1"} for role, content in pairs]
    messages = change(ChatCompletionRequest(model="m", messages=sent).messages)
    return [
        (m.role, m.content)
        if isinstance(m.content, str)
        else (m.role, [getattr(part, "text", part.type) for part in m.content])
        for m in messages
    ]


@pytest.mark.parametrize(
    ("sent", "kept"),
    [
        (f"{BILLING}\nBe brief.", "Be brief."),
        (f"{BILLING}Be brief; x=1;\nBe kind.", "Be brief; x=1;\nBe kind."),
        (f"{BILLING.rstrip(';')}\nBe brief.", "Be brief."),
        ("x-anthropic-billing-header: is a line", "x-anthropic-billing-header: is a line"),
        (f"Drop this:\n{BILLING}", f"Drop this:\n{BILLING}"),
        ([text(BILLING), text("Be brief."), IMAGE], ["Be brief.", "image_url"]),
        ([text(BILLING)], ""),
    ],
)
def test_only_the_billing_fields_are_removed(sent, kept):
    assert changed(without_billing_line, ("system", sent)) == [("system", kept)]


NOTE, MARKED = ("developer", "n"), "<system>n</system>"
AFTER_A_REPLY = {
    "before a user": ([NOTE, ("user", "u")], [("user", f"{MARKED}\n\nu")]),
    "twice": ([NOTE, NOTE, ("user", "u")], [("user", f"{MARKED}\n\n{MARKED}\n\nu")]),
    "before a result": ([NOTE, ("tool", "t")], [("tool", f"{MARKED}\n\nt")]),
    "after a user": ([("user", "u"), NOTE], [("user", f"u\n\n{MARKED}")]),
    "between results": (
        [("tool", "t"), NOTE, ("tool", "s")],
        [("tool", f"t\n\n{MARKED}"), ("tool", "s")],
    ),
    "between replies": ([NOTE, ("assistant", "b")], [("user", MARKED), ("assistant", "b")]),
    "with an image": (
        [("developer", [IMAGE]), ("user", "u")],
        [("user", ["<system>", "image_url", "</system>", "u"])],
    ),
}


@pytest.mark.parametrize(("sent", "placed"), AFTER_A_REPLY.values(), ids=AFTER_A_REPLY)
def test_a_late_instruction_loses_nothing_and_keeps_the_roles_alternating(sent, placed):
    start = [("system", "s"), ("user", "q"), ("assistant", "a")]
    assert changed(with_late_instructions_in_place, *start, *sent) == [*start, *placed]


def test_several_instructions_at_the_top_become_one():
    sent = ("system", "a"), ("developer", "b"), ("user", "c")
    assert changed(with_late_instructions_in_place, *sent) == [("system", "a\n\nb"), sent[-1]]
    assert changed(with_late_instructions_in_place, *sent[1:]) == list(sent[1:])
