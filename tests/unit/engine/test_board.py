import asyncio
from types import SimpleNamespace

from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from coda_sglang.engine.split import board


def test_each_reader_gets_each_message_once_and_a_silent_readers_rooms_are_orphaned(monkeypatch):
    monkeypatch.setattr(board, "_POLL_S", 0.01)

    async def talk():
        server = SimpleNamespace(app=web.Application())
        board.add_routes(None, server)
        async with TestClient(TestServer(server.app, host="127.0.0.1")) as client:

            async def read(reader, after, *rooms):
                poll = {"reader": reader, "after": after, "rooms": rooms}
                reply = await client.post("/coda/calls/read", json=poll)
                return await reply.json(content_type=None)

            await client.post("/coda/calls", json=[[1, "held"], [2, "called"]])
            assert (await client.post("/coda/calls", json=[[3, "other"]])).status == 400
            last, messages = await read("decode", 0, 1)
            assert messages == [[1, "held"], [2, "called"]]
            assert await read("prefill", last) == [last, []]
            monkeypatch.setattr(board, "_SILENCE_S", 0)
            assert await read("prefill", last) == [last + 1, [[1, "orphaned"]]]

    asyncio.run(talk())
