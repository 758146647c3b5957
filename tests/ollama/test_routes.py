"""The official client and plain HTTP, against backends that send what a test chooses."""

import asyncio
import json
import time

import ollama
import pytest

from tests.support import standin
from tests.support.gateway import eventually, standins
from tests.support.scripted import STREAM_END, STREAM_HEAD, chunk, plain_reply

HELLO = [{"role": "user", "content": "Hello"}]
USAGE = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 4}}


def delta(finish_reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish_reason}]}


def call_part(index, arguments, **first):
    function = {"name": first.pop("name", None), "arguments": arguments}
    return delta(tool_calls=[{"index": index, "function": function, **first}])


def stream(*events, end=b"data: [DONE]\n\n"):
    """In chunks of seven bytes, which cut through lines and characters."""
    text = b"".join(b"data: %b\r\n\r\n" % json.dumps(event, ensure_ascii=False).encode() for event in events) + end
    return STREAM_HEAD + b"".join(chunk(text[at : at + 7]) for at in range(0, len(text), 7)) + STREAM_END


@pytest.fixture
def client_of(stack):
    return lambda rig, **options: stack.enter_async_context(ollama.AsyncClient(rig.url, trust_env=False, **options))


@pytest.fixture
def answering(fronting, client_of):
    async def answering(script):
        return await client_of((await fronting(script))[0])

    return answering


async def lines_of(client, **fields):
    return [line async for line in await client.chat("m:latest", HELLO, stream=True, **fields)]


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
async def test_thinking_and_content_arrive_as_they_are_written_or_all_at_once(answering, field):
    events = delta(role="assistant"), delta(**{field: "Hm"}), delta(content="Grüß "), delta("length", content="dich")
    client = await answering(stream(*events, USAGE))
    *lines, last = await lines_of(client, think=True)
    assert [(line.message.thinking, line.message.content) for line in lines] == [
        ("Hm", ""),
        (None, "Grüß "),
        (None, "dich"),
    ]
    assert (last.model, last.done, last.done_reason, last.message.content) == ("m:latest", True, "length", "")
    assert (last.prompt_eval_count, last.eval_count) == (9, 4)
    assert 0 < last.eval_duration < last.total_duration
    whole = await client.generate("m", "Hello")
    assert (whole.thinking, whole.response, whole.eval_count) == ("Hm", "Grüß dich", 4)


async def test_each_tool_call_arrives_once_with_its_arguments_as_an_object(answering):
    parts = call_part(0, '{"ci', name="rain", id="a"), call_part(1, "", name="now"), call_part(0, 'ty": "Oslo"}')
    client = await answering(stream(*parts, delta("tool_calls")))
    with_calls, last = await lines_of(client)
    for message in (with_calls.message, (await client.chat("m", HELLO)).message):
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls]
        assert calls == [("rain", {"city": "Oslo"}), ("now", {})]
    assert (last.done_reason, last.message.tool_calls) == ("stop", None)


async def test_a_call_cut_off_by_the_limit_is_left_out_and_a_garbled_one_is_an_error(answering):
    cut = await (await answering(stream(call_part(0, '{"ci', name="rain"), delta("length")))).chat("m", HELLO)
    assert (cut.done_reason, cut.message.tool_calls) == ("length", None)
    with pytest.raises(ollama.ResponseError, match="tool rain"):
        await (await answering(stream(call_part(0, '{"ci', name="rain"), delta("stop")))).chat("m", HELLO)


async def test_a_backend_that_does_not_stream_is_understood(answering):
    calls = [{"function": {"name": name, "arguments": "{}"}} for name in ("rain", "now")]
    reply = {"choices": [{"message": {"content": "Hi", "tool_calls": calls}, "finish_reason": "stop"}]}
    message = (await (await answering(plain_reply(json.dumps(reply).encode()))).chat("m", HELLO)).message
    assert (message.content, [call.function.name for call in message.tool_calls]) == ("Hi", ["rain", "now"])


async def test_vllms_logprobs_for_a_raw_prompt_are_understood(answering):
    logprobs = {"tokens": ["a"], "token_logprobs": [-0.5], "top_logprobs": [{"a": -0.5, "b": -1.0}]}
    client = await answering(stream({"choices": [{"text": "a", "logprobs": logprobs, "finish_reason": "stop"}]}))
    (entry,) = (await client.generate("m", "x", raw=True, logprobs=True, top_logprobs=2)).logprobs
    assert (entry.token, entry.logprob, [top.token for top in entry.top_logprobs]) == ("a", -0.5, ["a", "b"])


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (stream(delta(content="Hi"), {"error": {"message": "out of memory"}}), "out of memory"),
        (stream(delta(content="Hi"), end=b""), "ended before its last token"),
        (stream(delta(content="Hi"), end=b"data: <html>\n\n"), "not in OpenAI's form"),
    ],
    ids=["error", "no end", "garbled"],
)
async def test_a_stream_that_goes_wrong_ends_in_an_error_and_never_looks_done(fronting, script, words):
    rig, _ = await fronting(script)
    status, text = await rig.call("POST", "/api/chat", json={"model": "m", "messages": HELLO})
    first, last = map(json.loads, text.splitlines())
    assert (status, first["done"], list(last)) == (200, False, ["error"])
    assert words in last["error"]
    status, body = await rig.call("POST", "/api/chat", json={"model": "m", "messages": HELLO, "stream": False})
    assert status == 502 and words in body["error"]


@pytest.mark.parametrize(
    ("reply", "status", "words"),
    [
        (plain_reply(b'{"error": {"message": "bad top_k"}}', 400), 400, "^bad top_k"),
        (plain_reply(b'{"detail": "no such route"}', 404), 404, "^no such route"),
        (plain_reply(b"<h1>Down</h1>", 503), 503, "answered 503: <h1>Down"),
        (plain_reply(b'{"message": "maximum context length is 8"}', 400), 400, "never shortens"),
        (stream({"error": "no slot"}), 502, "^no slot"),
    ],
    ids=["openai", "fastapi", "html", "too long", "first event"],
)
async def test_an_engines_refusal_keeps_its_status_and_its_words(answering, reply, status, words):
    with pytest.raises(ollama.ResponseError, match=words) as refusal:
        await lines_of(await answering(reply))
    assert refusal.value.status_code == status


async def test_embeddings_come_in_order_and_of_length_one_also_when_shortened(answering):
    data = [{"index": 1, "embedding": [0, 0, 0]}, {"index": 0, "embedding": [3, 4, 12]}]
    client = await answering(plain_reply(json.dumps({"data": data, "usage": {"prompt_tokens": 6}}).encode()))
    reply = await client.embed("m", ["a", "b"], dimensions=2)
    assert (reply.embeddings, reply.prompt_eval_count) == ([[0.6, 0.8], [0, 0]], 6)
    assert (await client.embeddings("m", "a")).embedding == pytest.approx([3 / 13, 4 / 13, 12 / 13])
    assert (await client.embed("m", "")).embeddings == []


async def test_an_empty_prompt_loads_and_keep_alive_says_for_how_long(start, client_of, tmp_path):
    journal = tmp_path / "journal"
    rig = await start({"models": {"a": {"cmd": standin.command("--journal", journal), "ttl": 600}}})
    client = await client_of(rig)
    assert (await client.generate("a", keep_alive=0)).done_reason == "unload"
    assert not standin.journal(journal)

    async def seconds_left():
        (model,) = (await client.ps()).models
        return model.expires_at.timestamp() - time.time()

    assert (await client.chat("a:latest")).done_reason == "load"
    assert await seconds_left() == pytest.approx(600, abs=100)
    await client.chat("a", HELLO, keep_alive="2h")
    assert await seconds_left() == pytest.approx(7200, abs=100)
    await client.generate("a", keep_alive=-1)
    assert await seconds_left() > 20 * 365 * 86400
    for ending in ({}, {"prompt": "Hello"}):
        await client.generate("a")
        await client.generate("a", keep_alive=0, **ending)
        assert (await client.ps()).models == []
        await eventually(lambda: rig.state("a") == "stopped")


async def test_a_client_that_leaves_stops_the_engines_work(start, tmp_path):
    journal = tmp_path / "journal"
    rig = await start({"models": {"a": {"cmd": standin.command("--journal", journal, "--pace", 0.01)}}})
    body = {"model": "a", "prompt": "Hello", "options": {"num_predict": 100_000}}
    async with rig.http.post("/api/generate", json=body) as response:
        assert json.loads(await response.content.readline())["response"] == "standin "
        response.close()
    await eventually(lambda: standin.journal(journal, "cancelled"))


async def test_every_listed_name_answers_and_unlisted_ones_stay_hidden(start, client_of):
    models = standins("a", aliases=["first"], capabilities={"in": ["text", "image"], "tools": True, "context": 4096})
    models |= standins("org/b:q4") | standins("hidden", unlisted=True)
    client = await client_of(await start({"models": models, "includeAliasesInList": True}))
    names = [model.model for model in (await client.list()).models]
    assert names == ["a:latest", "first:latest", "org/b:q4"]
    replies = await asyncio.gather(*(client.generate(name, "Hello") for name in (*names, "HIDDEN")))
    assert [reply.response.split()[0] for reply in replies] == ["a", "a", "org/b:q4", "hidden"]
    shown = await client.show("first:latest")
    assert shown.capabilities == ["completion", "tools", "vision"]
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 4096


@pytest.mark.parametrize("route", ["chat", "generate", "embed", "embeddings", "show", "pull"])
async def test_an_unknown_model_is_not_found_in_ollamas_words(fronting, route):
    rig, _ = await fronting()
    for fields in ({}, {"messages": HELLO, "prompt": "Hello", "input": "Hello"}):
        status, body = await rig.call("POST", f"/api/{route}", data=json.dumps({"model": "mm:latest", **fields}))
        assert status == 404
        assert body["error"].startswith("model 'mm:latest' not found. Did you mean m?")
    for bad in ("", "{", "[]", '{"model": 7}'):
        status, body = await rig.call("POST", f"/api/{route}", data=bad)
        assert status == 400 and isinstance(body["error"], str)


async def test_models_are_managed_in_the_config_and_not_through_this_api(answering):
    client = await answering(None)
    assert (await client.pull("m")).status == "success"
    for attempt in (client.create("n", from_="m"), client.copy("m", "n"), client.push("m"), client.delete("m")):
        with pytest.raises(ollama.ResponseError, match="config file") as refusal:
            await attempt
        assert refusal.value.status_code == 501


async def test_keys_are_needed_and_pages_of_other_sites_may_read_a_stream(fronting, client_of):
    rig, _ = await fronting(stream(delta("stop", content="Hi")), apiKeys=["sk-for-ollama-clients"])
    with pytest.raises(ollama.ResponseError) as refusal:
        await (await client_of(rig)).list()
    assert refusal.value.status_code == 401
    headers = {"Authorization": "Bearer sk-for-ollama-clients", "Origin": "app://obsidian.md"}
    async with rig.http.post("/api/chat", json={"model": "m", "messages": HELLO}, headers=headers) as response:
        assert response.content_type == "application/x-ndjson"
        assert response.headers["Access-Control-Allow-Origin"] == "app://obsidian.md"
