from unittest.mock import MagicMock

import pytest

from coda_sglang.engine.scheduler.replies import ReplyReader
from coda_sglang.policy.sessions.tool_calls import PERSON, UNKNOWN, UNNAMED_TOOL

BAR, LOW = "\uff5c", "\u2581"


def tagged(name, arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def deepseek(call):
    def tag(*words):
        return f"<{BAR}{LOW.join(('tool', *words))}{BAR}>"

    body = tag("call", "begin") + call.replace("|", tag("sep")) + tag("call", "end")
    return tag("calls", "begin") + body + tag("calls", "end")


def read(parser, reply, ending="stop"):
    tokenizer = MagicMock(decode=lambda *_, **__: reply)
    return ReplyReader(tokenizer, parser).read([], ending)


XML = (
    "<tool_call>\n<function=Bash>\n<parameter=command>\nls\n</parameter>\n</function>\n</tool_call>"
)
REPLIES = {
    "tagged": ("qwen", "Let me look.\n" + tagged("bash"), "bash"),
    "several": ("qwen", "\n".join(map(tagged, ("read", "bash", "read"))), "bash+read"),
    "long arguments": ("qwen", tagged("write", '{"text": "' + "x" * 200_000 + '"}'), "write"),
    "cut off": ("qwen", '<tool_call>\n{"name": "ed', UNNAMED_TOOL),
    "a name among the arguments": ("qwen", tagged("add", '{"name": "x", "arguments": 1}'), "add"),
    "not a call's JSON": ("qwen", "<tool_call>\n[1, 2]\n</tool_call>", UNNAMED_TOOL),
    "Qwen3-Coder": ("qwen3_coder", XML, "Bash"),
    "MiMo": ("mimo", XML, "Bash"),
    "MiniMax": (
        "minimax-m2",
        '<minimax:tool_call>\n<invoke name="grep">\n</invoke>\n</minimax:tool_call>',
        "grep",
    ),
    "GLM": (
        "glm47",
        "<tool_call>mcp__files.read<arg_key>path</arg_key><arg_value>a</arg_value></tool_call>",
        "mcp__files.read",
    ),
    "Mistral": ("mistral", '[TOOL_CALLS]bash[ARGS]{"command": "ls"}', "bash"),
    "Mistral as JSON": ("mistral", '[TOOL_CALLS] [{"name": "bash", "arguments": {}}]', "bash"),
    "Kimi": (
        "kimi_k2",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.bash:0"
        "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
        "bash",
    ),
    "gpt-oss": (
        "gpt-oss",
        "<|channel|>analysis<|message|>Look.<|end|><|start|>assistant<|channel|>commentary "
        "to=functions.shell <|constrain|>json<|message|>{}<|call|>",
        "shell",
    ),
    "DeepSeek V3": ("deepseekv3", deepseek("function|bash\n```json\n{}\n```"), "bash"),
    "DeepSeek V3.1": ("deepseekv31", deepseek("bash|{}"), "bash"),
    "Gemma 4": ("gemma4", "<|tool_call>call:bash{}<tool_call|>", "bash"),
    "Llama": ("llama3", '<|python_tag|>{"name": "search", "parameters": {}}', "search"),
    "Python": ("pythonic", "[bash(command='ls')]", "bash"),
    "bare": ("qwen", '[{"name": "a", "parameters": {}}, {"name": "b", "parameters": {}}]', "a+b"),
    "JSON that is an answer": ("qwen", '{"name": "Coda", "version": 1}', PERSON),
    "only thought about": ("qwen", f"<think>{tagged('bash')}</think>Done.", PERSON),
    "prose": ("qwen", "The tests pass now.", PERSON),
    "no parser, a common format": (None, XML, "Bash"),
    "no parser, another format": (None, "[bash(command='ls')]", UNKNOWN),
}


@pytest.mark.parametrize(("parser", "reply", "expected"), REPLIES.values(), ids=REPLIES)
def test_what_a_reply_waits_on(parser, reply, expected):
    assert read(parser, reply) == expected


def test_a_reply_that_ran_out_of_tokens_is_classed_as_unknown():
    assert read("qwen", "The tests", ending="length") == UNKNOWN
