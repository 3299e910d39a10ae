"""The work whose tokens every mode must give as a plain server does."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.server import tokens

# Names the file that has a plain server's.
VARIABLE = "CODA_TEST_PLAIN_TOKENS"
CONTINUATIONS = 2


def replies_of(server):
    """To eight prompts at once, and then to a session of three turns."""
    prompts = [tokens(length, seed=length) for length in (5, 40, 64, 100, 300, 513, 700, 1300)]
    with ThreadPoolExecutor(len(prompts)) as threads:
        replies = [r["output_ids"] for r in threads.map(lambda p: server.generate(p, 12), prompts)]
    history = tokens(400, seed=1)
    for turn in range(1 + CONTINUATIONS):
        replies.append(server.generate(history, 40)["output_ids"])
        history += replies[-1] + tokens(50, seed=turn + 2)
    return replies
