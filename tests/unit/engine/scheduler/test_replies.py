import pytest

from coda_sglang.policy.sessions.tool_calls import PERSON, UNKNOWN, UNNAMED_TOOL, waits_on

BAR, LOW = "\uff5c", "\u2581"
DEEPSEEK = f"<{BAR}tool{LOW}calls{LOW}begin{BAR}><{BAR}tool{LOW}call{LOW}begin{BAR}>"
SEPARATOR = f"<{BAR}tool{LOW}sep{BAR}>"


def tagged(name, arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


REPLIES = {
    "tagged": ("Let me look.\n" + tagged("bash"), "bash"),
    "several": (tagged("read") + tagged("bash") + tagged("read"), "bash+read"),
    "long arguments": (tagged("write", '{"text": "' + "x" * 200_000 + '"}'), "write"),
    "cut off in its arguments": ('<tool_call>\n{"name": "edit", "arguments": {"pa', "edit"),
    "cut off in its name": ('<tool_call>\n{"name": "ed', UNNAMED_TOOL),
    "a name among the arguments": (tagged("add", '{"name": "x", "arguments": 1}'), "add"),
    "Qwen3-Coder": ("<tool_call>\n<function=Bash>\n<parameter=command>\nls", "Bash"),
    "invoke": ('<minimax:tool_call>\n<invoke name="grep">', "grep"),
    "GLM": ("<tool_call>mcp__files.read\n<arg_key>path</arg_key>", "mcp__files.read"),
    "Mistral": ('[TOOL_CALLS]bash[ARGS]{"command": "ls"}', "bash"),
    "Mistral as JSON": ('[TOOL_CALLS] [{"name": "bash", "arguments": {}}]', "bash"),
    "Kimi": ("<|tool_call_begin|>functions.bash:0<|tool_call_argument_begin|>{}", "bash"),
    "gpt-oss": ("<|channel|>commentary to=functions.shell <|constrain|>json", "shell"),
    "DeepSeek V3": (f"{DEEPSEEK}function{SEPARATOR}bash\n```json", "bash"),
    "DeepSeek V3.1": (f"{DEEPSEEK}bash{SEPARATOR}{{}}", "bash"),
    "Llama": ('<|python_tag|>{"name": "search", "parameters": {}}', "search"),
    "bare": ('[{"name": "a", "parameters": {}}, {"name": "b", "parameters": {}}]', "a+b"),
    "JSON that is an answer": ('{"name": "Coda", "version": 1}', PERSON),
    "only thought about": (f"<think>{tagged('bash')}</think>Done.", PERSON),
    "prose": ("The tests pass now.", PERSON),
}


@pytest.mark.parametrize(("reply", "expected"), REPLIES.values(), ids=REPLIES)
def test_what_a_reply_waits_on(reply, expected):
    assert waits_on(reply, silence_means_person=True) == expected


def test_silence_is_unknown_where_a_call_could_have_been_missed():
    assert waits_on("[bash(command='ls')]", silence_means_person=False) == UNKNOWN
    assert waits_on(tagged("bash"), silence_means_person=False) == "bash"
