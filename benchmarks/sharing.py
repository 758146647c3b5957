"""What sharing by memory and saved conversations gain, with real llama-server and real models."""

import os
import statistics
import tempfile
import time
from pathlib import Path

from tests.support.gateway import Served, gateway_process
from tests.support.real_engine import llama_server
from tests.support.real_models import larger_gguf, small_gguf

ROUNDS = 10
RETURNS = 3
CONVERSATION_TOKENS = 2000


def config(models: dict[str, dict], router: str) -> dict:
    engines = {"llama.cpp": {"command": str(llama_server())}}
    return {"engines": engines, "models": models, "routing": {"router": {"use": router}}}


def ask(served: Served, model: str, messages: list[dict], tokens: int) -> dict:
    status, answer = served.chat(model, messages=messages, max_tokens=tokens, temperature=0, ignore_eos=True)
    if status != 200:
        raise SystemExit(f"{model} answered {status}: {answer}")
    return answer


def starts(served: Served) -> int:
    return served.log().count("> starts")


def alternate(folder: Path, router: str) -> tuple[float, int]:
    """The seconds and the engine starts that the rounds take, after one round to warm up."""
    files = {"a": small_gguf(), "b": larger_gguf(), "c": small_gguf()}
    models = {name: {"model": str(file), "context": 2048} for name, file in files.items()}
    with gateway_process(folder, config(models, router)) as served:
        for turn in range(ROUNDS + 1):
            if turn == 1:
                began, warm_starts = time.monotonic(), starts(served)
            for model in models:
                ask(served, model, [{"role": "user", "content": f"Name {turn + 2} rivers."}], 16)
        return time.monotonic() - began, starts(served) - warm_starts


def long_story(served: Served, model: str) -> str:
    text = " ".join(f"On day {day} the keeper counted {day * 7 % 23} boats and one seal." for day in range(400))
    tokens = served.call("POST", f"/upstream/{model}/tokenize", {"content": text})[1]["tokens"]
    return served.call("POST", f"/upstream/{model}/detokenize", {"tokens": tokens[:CONVERSATION_TOKENS]})[1]["content"]


def come_back(folder: Path, save: bool) -> tuple[float, int]:
    """The seconds to the first token after another model has run, and the prompt tokens that were read again."""
    talker = {"model": str(larger_gguf()), "context": 4096, "saveConversations": save}
    models = {"talker": talker, "other": {"model": str(small_gguf()), "context": 2048}}
    seconds = []
    with gateway_process(folder, config(models, "group")) as served:
        messages = [{"role": "user", "content": long_story(served, "talker")}]
        answer = ask(served, "talker", messages, 1)
        for _ in range(RETURNS):
            ask(served, "other", [{"role": "user", "content": "Hello"}], 1)
            messages += [answer["choices"][0]["message"], {"role": "user", "content": "Go on."}]
            began = time.monotonic()
            answer = ask(served, "talker", messages, 1)
            seconds.append(time.monotonic() - began)
    return statistics.median(seconds), answer["timings"]["prompt_n"]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["RIGFIT_HOME"] = name
        print(f"| Router | {3 * ROUNDS} requests | Swaps |\n|---|---|---|")
        totals = []
        for router in ("memory", "group"):
            seconds, swaps = alternate(folder, router)
            totals.append(seconds)
            print(f"| `{router}` | {seconds:.1f} s | {swaps} |", flush=True)
        print(f"\nSharing is {totals[1] / totals[0]:.1f} times as fast.\n")

        print("| `saveConversations` | First token | Prompt tokens read |\n|---|---|---|")
        waits = []
        for save in (True, False):
            seconds, tokens = come_back(folder, save)
            waits.append(seconds)
            print(f"| `{str(save).lower()}` | {seconds:.2f} s | {tokens:,} |", flush=True)
        print(f"\nThe first token comes {waits[1] / waits[0]:.1f} times sooner.")


if __name__ == "__main__":
    main()
