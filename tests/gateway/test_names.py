import json

import pytest

from tests.support import standin
from tests.support.checkpoints import llama_gguf
from tests.support.gateway import chat_body, eventually, standins
from tests.support.scripted import STREAM_HEAD, plain_reply


async def listed(rig):
    return {entry["id"]: entry for entry in (await rig.get("/v1/models"))["data"]}


async def test_the_list_has_llama_swaps_shape(start):
    can = {"in": ["text", "image"], "out": ["text"], "tools": True, "context": 4096}
    models = standins("b/c", aliases=["a"], name="Bee", metadata={"k": 1}, capabilities=can)
    rig = await start(
        {"includeAliasesInList": True, "models": models | standins("hidden", unlisted=True, aliases=["h"])}
    )
    entries = await listed(rig)
    assert list(entries) == ["a", "b/c"]
    assert entries["a"]["meta"]["llamaswap"] == {"k": 1, "type": "alias", "modelID": "b/c"}
    assert entries["b/c"] | {"created": 0} == {
        "id": "b/c",
        "object": "model",
        "created": 0,
        "owned_by": "llama-swap",
        "name": "Bee",
        "status": {"value": "unloaded"},
        "meta": {"llamaswap": {"k": 1, "type": "model", "aliases": ["a"]}, "n_ctx": 4096},
        "architecture": {
            "input_modalities": ["text", "image"],
            "output_modalities": ["text"],
            "modality": "text+image->text",
        },
        "capabilities": {"vision": True, "function_calling": True},
        "supported_parameters": ["tools", "tool_choice"],
        "context_length": 4096,
        "context_window": 4096,
    }
    assert [(await rig.get(f"/v1/models/{name}"))["id"] for name in ("b/c", "b%2Fc", "a")] == ["b/c", "b/c", "a"]
    assert (await rig.call("GET", "/v1/models/nobody"))[0] == 404


async def test_a_models_context_is_listed_before_it_has_ever_run(start, tmp_path):
    weights = llama_gguf(tmp_path / "m.gguf", layers=2)
    rig = await start(
        {"hardware": "64GiB RAM", "models": {"m": {"cmd": f"llama-server -m {weights} -c 3072 --port ${{PORT}}"}}}
    )
    assert (await listed(rig))["m"]["context_length"] == 3072
    assert rig.state("m") == "stopped"


async def test_an_opaque_engine_is_asked_for_its_context_once(fronting):
    rig, backend = await fronting(
        plain_reply(b'{"default_generation_settings":{"n_ctx":777},"modalities":{"vision":true}}')
    )
    await rig.chat("m")
    for _ in range(2):
        entry = (await listed(rig))["m"]
        assert (entry["context_length"], entry["capabilities"]) == (777, {"vision": True})
    assert len(backend.requests) == 2


async def test_a_profile_pins_and_disables_names_and_survives_a_reload(start):
    config = {"models": standins("a", "b"), "profiles": {"work": {"pins": {"fast": "a", "b": None}}}}
    rig = await start(config)
    assert (await rig.chat("fast"))[0] == 404
    for body, status in (({}, 400), ({"name": "play"}, 404), ({"name": "work"}, 200)):
        assert (await rig.call("PUT", "/api/profiles/active", json=body))[0] == status
    await rig.reload(config)
    assert (await rig.get("/api/profiles"))["active"] == "work"
    assert (await rig.chat("fast"))[1]["model"] == "a"
    assert "disables" in (await rig.chat("b"))[1]["error"]["message"]
    assert (await listed(rig))["fast"]["meta"]["llamaswap"] == {"type": "profile"}


async def test_warm_takes_what_is_loaded_and_pin_the_first(start):
    selectors = {strategy: {"strategy": strategy, "targets": ["a", "b"]} for strategy in ("warm", "pin")}
    rig = await start({"models": standins("a", "b"), "selectors": selectors})
    assert [(await rig.chat(name))[1]["model"] for name in ("b", "warm", "pin", "warm")] == ["b", "b", "a", "a"]
    await rig.chat("b")
    assert [(await listed(rig))[name]["status"]["value"] for name in ("warm", "pin")] == ["loaded", "unloaded"]


async def test_spillover_fills_a_target_before_the_next(start, scripted, stack):
    peer = await scripted(STREAM_HEAD)
    selector = {"strategy": "spillover", "targets": ["p/a", "p/b"], "settings": {"spillover": 2}}
    rig = await start({"peers": {"p": {"proxy": peer.url, "models": ["a", "b"]}}, "selectors": {"s": selector}})
    streams = [await stack.enter_async_context(rig.http.post("/completion", json=chat_body("s"))) for _ in range(4)]
    streams[0].close()
    await eventually(lambda: len(rig.gateway.inflight.calls) == 3)
    await stack.enter_async_context(rig.http.post("/completion", json=chat_body("s")))
    assert [json.loads(seen.body)["model"] for seen in peer.requests] == ["a", "a", "b", "b", "a"]


async def test_fit_takes_the_target_that_evicts_nobody(start):
    sizes = {"resident": 6, "large": 8, "small": 4}
    models = {name: {"cmd": standin.command("--name", name), "capacities": {"v": size}} for name, size in sizes.items()}
    selectors = {
        "any": {"strategy": "fit", "targets": ["large", "small"]},
        "polite": {"strategy": "fit", "targets": ["large"], "settings": {"no_evict": True}},
    }
    router = {"use": "capacity", "settings": {"capacity": {"pools": {"v": 10}}}}
    rig = await start({"models": models, "selectors": selectors, "routing": {"router": router}})
    await rig.chat("resident")
    assert (await rig.chat("any"))[1]["engine"] == "small"
    assert (await rig.chat("polite"))[0] == 429


async def test_a_peer_gets_the_bare_name_its_own_host_and_no_browser_headers(start, scripted):
    peer = await scripted()
    peers = {
        "p": {"proxy": peer.url, "models": ["both", "only"], "filters": {"setParams": {"t": 1}}},
        "q": {"proxy": peer.url, "models": ["both"]},
    }
    rig = await start({"peers": peers})
    headers = {"Origin": "http://page", "Sec-Fetch-Mode": "cors", "Authorization": "Bearer the-clients-own"}
    statuses = [
        (await rig.call("POST", "/infill", json={"model": name}, headers=headers))[0]
        for name in ("p/both", "only", "both")
    ]
    assert statuses == [200, 200, 404]
    seen = peer.requests[0]
    assert json.loads(seen.body) == {"model": "both", "t": 1}
    assert (seen.headers["host"], seen.headers["authorization"]) == (f"127.0.0.1:{peer.port}", "Bearer the-clients-own")
    assert not {"origin", "sec-fetch-mode"} & set(seen.headers)


@pytest.mark.parametrize("failure", [plain_reply(status=500), plain_reply(b"<html>")])
async def test_discovery_follows_its_rules_and_keeps_the_last_good_list(start, scripted, failure):
    second_hand = [{"id": f"qwen-{kind}", "meta": {"llamaswap": {"type": kind}}} for kind in ("peer", "alias")]
    offer = [{"id": "qwen-1", "context_length": 99}, {"id": "qwen-old"}, {"id": "other"}, *second_hand]
    replies = [plain_reply(json.dumps({"data": offer}).encode()), failure]

    async def script(request, reader, writer):
        writer.write(replies.pop(0))

    peer = await scripted(script)
    rig = await start(
        {"peers": {"p": {"proxy": peer.url, "apiKey": "k", "models": ["fixed", "add ^qwen", "remove old"]}}}
    )
    await eventually(lambda: "qwen-1" in rig.gateway.peers.models("p"))
    assert (await rig.call("POST", "/api/peers/p/refresh"))[0] == 502
    entries = await listed(rig)
    assert (list(entries), entries["p/qwen-1"]["context_length"]) == (["p/fixed", "p/qwen-1"], 99)
    (described,) = await rig.get("/api/peers")
    assert (described["id"], described["models"], described["catalog"]["models"]) == ("p", 2, 1)
    assert described["catalog"]["lastError"] and described["catalog"]["fetchedAt"]
    assert peer.requests[0].headers["x-api-key"] == "k"


async def test_what_a_peer_says_of_its_models_is_listed_if_it_has_the_right_form(start, scripted):
    offer = [
        {"id": "a", "name": "Ay", "description": "first", "status": {"value": "loaded"}, "context_length": 99},
        {"id": "b", "name": 7, "capabilities": ["tool_use"], "context_length": "8k", "architecture": "llama"},
    ]
    peer = await scripted(plain_reply(json.dumps({"data": offer}).encode()))
    rig = await start({"peers": {"p": {"proxy": peer.url, "models": ["add ."]}}})
    await eventually(lambda: rig.gateway.peers.models("p"))
    assert [model["name"] for model in (await rig.get("/api/tags"))["models"]] == ["p/a:latest", "p/b:latest"]
    a, b = (await listed(rig)).values()
    assert (a["name"], a["description"], a["status"], a["context_window"]) == ("p: Ay", "first", offer[0]["status"], 99)
    assert b["name"] == "p: b" and not {"capabilities", "context_length", "architecture"} & set(b)


async def test_a_name_from_ollamas_list_works_on_openais_routes(start):
    rig = await start({"models": standins("m")})
    (listed,) = (await rig.get("/api/tags"))["models"]
    status, reply = await rig.chat(listed["name"])
    assert (listed["name"], status, reply["model"]) == ("m:latest", 200, "m")
    assert (await rig.chat("other:latest"))[0] == 404


async def test_an_error_on_anthropics_route_has_its_shape_too(start):
    status, reply = await (await start({})).call("POST", "/v1/messages", json={"model": "absent"})
    assert (status, reply["type"], reply["error"]["type"]) == (404, "error", "invalid_request_error")
