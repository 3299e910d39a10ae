import json
import runpy
from array import array
from pathlib import Path

import pytest
import yaml

from coda_sglang.config import StartupError
from coda_sglang.fleet import build_app
from coda_sglang.fleet.config import FleetConfig
from coda_sglang.fleet.prompts import prompt_of
from coda_sglang.policy.routing.prefixes import prefix_hashes
from coda_sglang.policy.routing.router import Router
from coda_sglang.policy.routing.rule import CodaRouting
from coda_sglang.policy.routing.telemetry import HeldSession, Label, Snapshot

EXAMPLES = Path(__file__).parents[3] / "examples"
SERVER = {"model_path": "model"}
TEXT = " ".join(map(str, range(500)))


def prompt(**body):
    return prompt_of(json.dumps(body).encode())


@pytest.mark.parametrize(
    ("args", "named"),
    [
        ({}, "server"),
        ({"server": {}}, "model_path"),
        ({"server": SERVER, "replicas": 0}, "replicas"),
        ({"server": SERVER, "replica": 2}, "unknown field `replica`"),
        ({"server": "{"}, "Engine keywords"),
        ({"server": SERVER | {"dp_size": 2}}, "raise replicas"),
        ({"server": SERVER | {"schedule_policy": "lpm"}}, "schedule_policy"),
        ({"server": SERVER | {"port": 30000}}, "http_options"),
        ({"server": SERVER | {"tp_size": "two"}}, "tp_size"),
        ({"server": SERVER | {"api_key": 1234}}, "in quotes"),
        ({"server": SERVER | {"coda_tau_ms": -1}}, "--coda-tau-ms"),
    ],
)
def test_a_bad_argument_is_named(args, named):
    with pytest.raises(StartupError, match=named):
        build_app(args)


def test_a_replica_gets_a_gpu_for_each_rank_and_never_the_fleets_key():
    server = {"model_path": Path("model"), "tp_size": 4, "api_key": "key"}
    config = FleetConfig.from_args({"server": server})
    assert config.gpus_per_replica == 4
    assert config.replica_keywords == SERVER | {"tp_size": 4, "schedule_policy": "coda"}


def test_arguments_may_be_text_as_from_serve_run():
    config = FleetConfig.from_args({"replicas": "3", "server": json.dumps(SERVER)})
    assert (config.replicas, config.server) == (3, SERVER)


def test_both_examples_build_an_application():
    from ray.serve import Application
    from ray.serve.schema import ServeDeploySchema

    document = yaml.safe_load((EXAMPLES / "fleet.yaml").read_text())
    (listed,) = ServeDeploySchema.model_validate(document).applications
    assert listed.import_path == "coda_sglang.fleet:build_app"
    assert isinstance(build_app(listed.args), Application)
    assert isinstance(runpy.run_path(str(EXAMPLES / "fleet.py"))["app"], Application)


def test_tokens_are_hashed_as_a_scheduler_hashes_them():
    ids = list(range(200))
    expected = 200, prefix_hashes(array("q", ids), (None, "salt")), True
    assert prompt(input_ids=ids, cache_salt="salt") == expected
    assert prompt(input_ids=[ids, [1]], cache_salt="salt") == expected
    assert prompt(prompt=ids, cache_salt="salt") == expected
    for layout in ({"indent": "\t"}, {"separators": (",", ":")}, {"separators": (" ,\r\n", ":")}):
        body = json.dumps({"cache_salt": "salt", "input_ids": [ids], "text": None}, **layout)
        assert prompt_of(body.encode()) == expected


@pytest.mark.parametrize("text", ["1, 2, 3, " * 99, ["[1, 2]" * 99], [TEXT, TEXT]])
def test_a_prompt_of_digits_is_still_text(text):
    found = prompt(prompt=text, input_ids=None)
    assert not found.is_exact
    assert found.hashes


def test_a_next_request_keeps_the_hashes_however_the_client_wraps_its_text():
    block = {"type": "text", "text": TEXT, "cache_control": {"type": "ephemeral"}}
    first = prompt(messages=[{"role": "user", "content": [block]}], system="s")
    turns = [{"role": "user", "content": TEXT}, {"role": "assistant", "content": TEXT}]
    second = prompt(system="s", messages=turns, temperature=1)

    assert 0 < len(first.hashes) < len(second.hashes)
    assert second.hashes[: len(first.hashes) - 1] == first.hashes[:-1]
    for other in (
        prompt(system="t", messages=turns),
        prompt(system="s", messages=turns, cache_salt="x"),
    ):
        assert not set(other.hashes) & set(second.hashes)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda data: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
        lambda data: {"type": "image", "source": {"type": "base64", "data": data}},
    ],
)
def test_an_image_counts_the_same_whatever_its_bytes_and_tells_sessions_apart(wrap):
    small, large = (prompt(messages=[wrap(data), TEXT]) for data in ("AAAA", "AAAA" * 500_000))
    assert small.length == large.length < 1100 + len(TEXT) // 4
    assert small.hashes[-1] != large.hashes[-1]


def test_an_adapter_is_part_of_the_namespace_however_it_is_named():
    ids = list(range(200))
    named = prompt(prompt=ids, model="base:a")
    assert named == prompt(input_ids=ids, lora_path="a")
    assert not named.is_exact and not prompt(input_ids=ids, image_data="x").is_exact
    assert not set(named.hashes) & set(prompt(prompt=ids, model="base").hashes)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b"\xff",
        b'{"input_ids": [1, "a"]}',
        b'{"input_ids": [1e99]}',
        b'{"input_ids": [' + b"9" * 99 + b"]}",
        b'{"input_ids": [[], [1]]}',
        b'{"text": "\xff"}',
        b'{"text":' + b"[" * 9999,
    ],
)
def test_an_unreadable_body_has_no_prefix(body):
    assert prompt_of(body).hashes == []


def test_a_label_survives_a_header():
    label = Label("id", [0, 2**64 - 1])
    assert Label.decode(label.encode()) == label


def test_a_removed_worker_leaves_nothing_in_the_router():
    router = Router(CodaRouting())
    router.update(Snapshot(worker=0, version=1, sessions=(HeldSession((7,), 64, 64),)), 0)
    router.route_hashed("id", 128, [1, 2], [0], 0)
    router.forget(0)
    assert (router.workers, len(router.index)) == ({}, 0)
