import asyncio
import os
import re
import signal
import sys

import psutil
import pytest

from tests.support import standin
from tests.support.checkpoints import QUANTIZATIONS, config_folder, llama_gguf, tiny_gguf
from tests.support.commands import messages, rigfit, value_of, write_config
from tests.support.gateway import eventually, standins
from tests.support.real_engine import built_llama_cpp, llama_server
from tests.support.real_models import small_gguf

CARD = "RTX 3090 + 32GiB RAM"
SEVENTY_B = {"layers": 80, "hidden": 8192, "heads": 64, "feed_forward": 28672}


def checked(folder, entry, **machines):
    hosts = {name: {"url": f"http://{name}.example:7770", "hardware": text} for name, text in machines.items()}
    config = write_config(folder, {"big": {"span": list(machines), **entry}}, hosts=hosts)
    assert rigfit("check", config, "--offline").out
    return rigfit("check", config, "--offline", "--json")


def test_a_model_too_large_for_either_host_is_split_by_their_memory(tmp_path):
    entry = {"model": llama_gguf(tmp_path / "m.gguf", **SEVENTY_B), "context": 8192, "offload": "off"}
    outcome = checked(tmp_path, entry, a=CARD, b="RTX 5090 + 32GiB RAM")
    model = outcome.json["models"]["big"]
    assert (outcome.status, model["fit"]["verdict"]) == (0, "fits")
    assert [pool["name"] for pool in model["fit"]["pools"]] == ["a/gpu0", "b/gpu0", "ram"]
    smaller, larger = map(float, value_of(model["argv"], "--tensor-split").split(","))
    assert 0 < smaller < larger
    assert value_of(model["argv"], "--rpc") == "${ADDRESS.a}:${PORT.a},${ADDRESS.b}:${PORT.b}"
    assert "no authentication" in messages(outcome.json)["span-is-unauthenticated"]


def test_what_does_not_fit_even_so_names_the_hosts_pool(tmp_path):
    entry = {"model": llama_gguf(tmp_path / "m.gguf", **SEVENTY_B), "offload": "off"}
    outcome = checked(tmp_path, entry, a="RTX 3060 + 8GiB RAM", b="RTX 3060 + 8GiB RAM")
    assert outcome.status == 1
    assert "b/gpu0" in messages(outcome.json)["does-not-fit"]


def test_vllm_splits_tensors_inside_a_host_and_layers_between_hosts(tmp_path):
    folder = config_folder(tmp_path / "m", "qwen3.5-122b-a10b", quantization_config=QUANTIZATIONS["awq"])
    two = "2x RTX 3090 + 64GiB RAM"
    model = checked(tmp_path, {"model": folder}, a=two, b=two).json["models"]["big"]
    flags = ("--tensor-parallel-size", "--pipeline-parallel-size", "--distributed-executor-backend")
    assert [value_of(model["argv"], flag) for flag in flags] == ["2", "2", "ray"]
    assert {"RAY_ADDRESS=${ADDRESS.a}:${PORT.a}", "VLLM_HOST_IP=${ADDRESS.a}"} <= set(model["env"])
    assert not [setting for setting in model["env"] if "VISIBLE" in setting]
    assert (
        "one vendor" in messages(checked(tmp_path, {"model": folder}, a=two, b="64GiB RAM").json)["impossible-setting"]
    )


@pytest.fixture
def spanning(fleet_of, tmp_path):
    """Two hosts whose llama.cpp answers questions about itself for real, and otherwise runs stand-ins."""
    runs = f'exec "{sys.executable}" -IS "{standin.__file__}" --journal "{tmp_path}/journal" "$@" --name'
    asked = f'case "$*" in *--help*|*--version*|*--list-devices*) exec "{llama_server()}" "$@";; esac'
    for name, script in (("llama-server", f"{asked}\n{runs} engine"), ("ggml-rpc-server", f"{runs} worker")):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    async def start(**more):
        models = {"big": {"model": str(tiny_gguf(tmp_path / "m.gguf")), "span": ["a", "b"], "context": 512}, **more}
        engines = {"llama.cpp": {"command": str(tmp_path / "llama-server")}}
        return await fleet_of("a b", models, engines=engines, hardware="4GiB RAM")

    return start


def started(folder, name):
    return [entry for entry in standin.journal(folder / "journal", "start") if entry["name"] == name]


def held(rig):
    return [holder["model"] for pool in rig.gateway.status()["pools"] for holder in pool["holders"]]


async def test_workers_start_first_hold_their_memory_and_all_is_freed_when_one_dies(spanning, tmp_path):
    fleet = await spanning()
    assert await fleet.served_by("b", "big") == "a"
    workers, (engine,) = started(tmp_path, "worker"), started(tmp_path, "engine")
    posts = [f"{value_of(worker['argv'], '--host')}:{value_of(worker['argv'], '--port')}" for worker in workers]
    assert value_of(engine["argv"], "--rpc") == ",".join(posts)
    assert held(fleet["a"]) == ["big"]
    assert "big for a" in held(fleet["b"])[0]

    os.kill(workers[1]["pid"], signal.SIGKILL)
    await eventually(lambda: not held(fleet["a"]) and not held(fleet["b"]))
    assert not [entry for entry in (*workers, engine) if psutil.pid_exists(entry["pid"])]
    assert "on b, its worker was killed" in fleet["a"].gateway.supervisor.model_status("big").last_error


async def test_an_idle_span_gives_way_to_a_model_that_needs_a_workers_host(spanning):
    fleet = await spanning(**standins("own", hosts=["b"], memory={"ram": "4000MiB"}))
    await fleet.served_by("a", "big")
    async with asyncio.timeout(30):
        assert await fleet.served_by("a", "own") == "b"
    assert fleet["a"].state("big") == "stopped"


async def test_a_host_that_is_down_is_named_and_nothing_is_left_running(spanning, tmp_path):
    fleet = await spanning()
    await fleet.served_by("a", "big")
    await fleet.stop("b")
    await eventually(
        lambda: not any(psutil.pid_exists(entry["pid"]) for entry in standin.journal(tmp_path / "journal"))
    )
    await eventually(lambda: not held(fleet["a"]))
    status, reply = await fleet["a"].chat("big")
    assert status >= 500
    assert re.search("host b is down|on b, ", reply["error"]["message"])


@pytest.mark.slow
@pytest.mark.timeout(1800)
async def test_a_real_model_answers_from_two_real_rpc_workers(fleet_of):
    models = {"big": {"model": str(small_gguf()), "span": ["a", "b"], "context": 512}}
    engines = {"llama.cpp": {"command": str(built_llama_cpp() / "llama-server")}}
    fleet = await fleet_of("a b", models, engines=engines, hardware="4GiB RAM")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    _, reply = await fleet["b"].chat("big", messages=question, max_tokens=12, temperature=0)
    assert "Paris" in reply["choices"][0]["message"]["content"]
    log = await fleet["a"].get("/api/logs/big")
    assert len({line.split("RPC0[")[1] for line in log.splitlines() if "RPC0[" in line and "model buffer" in line}) == 2
    await fleet["a"].call("POST", "/api/models/unload/big")
    await eventually(lambda: not held(fleet["b"]))
