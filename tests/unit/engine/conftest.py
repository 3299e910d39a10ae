from types import SimpleNamespace

import pytest


@pytest.fixture(scope="session")
def srt():
    from sglang.srt import plugins, server_args

    plugins.load_plugins()
    # Imported after the plugins were loaded, which is the harder order.
    from sglang.srt.entrypoints.engine import Engine

    plugins.load_plugins()
    return SimpleNamespace(
        parse=lambda *flags: server_args.prepare_server_args(["--model-path", "unused", *flags]),
        ServerArgs=server_args.ServerArgs,
        Engine=Engine,
    )
