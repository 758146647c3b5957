import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rigfit.engines.wrappers import unwrap


def unwrapped(command, **env):
    return unwrap(shlex.split(command), env)


@pytest.mark.parametrize(
    "command",
    [
        "vllm serve m",
        "env vllm serve m",
        "/usr/bin/env -u X -- vllm serve m",
        "env -S 'A=1 vllm serve' m",
        "uv run vllm serve m",
        "uv --quiet run --no-sync --python 3.12 --with=flashinfer vllm serve m",
        "uvx --from vllm vllm serve m",
        "uv tool run vllm@latest serve m",
        "conda run --no-capture-output -n llm vllm serve m",
        "nice -n 5 ionice -c2 -n 7 vllm serve m",
        "nice -10 vllm serve m",
        "numactl --interleave=all -N 0 taskset -c 0-7 vllm serve m",
        "timeout -s KILL 1h stdbuf -oL nohup vllm serve m",
        "sudo -u llm A=1 vllm serve m",
        "sh -c 'exec vllm serve m'",
        "bash -lc 'set -e; ulimit -n 9999 && vllm serve m 2>&1 | tee -a log'",
        "bash -euo pipefail -c 'vllm serve m >/tmp/log 2>&1 & wait'",
        "sh -c 'vllm 2>err serve >>out m |\n tee log'",
        "bash -c 'vllm serve \\\n m\nrm -f lock'",
        "sh -c \"env A=1 bash -c 'uv run vllm serve m'\"",
        "docker run --rm -it --entrypoint vllm image serve m",
        "podman run --entrypoint /bin/bash image -c 'exec vllm serve m'",
    ],
)
def test_the_engine_is_found_inside_its_wrappers(command):
    assert unwrapped(command).argv == ("vllm", "serve", "m")


@pytest.mark.parametrize(
    "command",
    ["docker compose up", "docker start -a llm", "sh start.sh", "uv pip list", "env", 'sh -c "a \'b"', "ssh h vllm"],
)
def test_what_cannot_be_seen_through_is_left_alone(command):
    assert unwrapped(command).argv == tuple(shlex.split(command))


def test_modules_are_spelled_one_way():
    assert unwrapped("uv run -m vllm.x --model m").argv == ("python", "-m", "vllm.x", "--model", "m")
    assert unwrapped("/v/python3.12 -u -X dev -m vllm.x -q").argv == ("/v/python3.12", "-m", "vllm.x", "-q")


def test_settings_gather_from_every_layer_and_the_innermost_wins():
    command = unwrapped("env -u D A=1 B=1 sh -c 'export B=2; C=$B$A exec llama-server --port ${PORT}'", D="0", PORT="1")
    assert command.env == {"A": "1", "B": "2", "C": "21", "PORT": "1"}
    assert command.argv == ("llama-server", "--port", "${PORT}")


def test_a_setting_for_another_statement_does_not_reach_the_server():
    assert unwrapped("sh -c 'A=1 prepare; llama-server'").env == {}


def test_json_in_a_script_stays_one_word():
    assert unwrap(["sh", "-c", """vllm --c '{"a": "b;c"}'"""], {}).argv == ("vllm", "--c", '{"a": "b;c"}')


def test_relative_paths_start_where_the_script_went():
    command = unwrapped("env -C /opt bash -c 'cd llm && . env/bin/activate && vllm serve m'")
    assert command.host_path("models/m") == "/opt/llm/models/m"
    assert command.host_path("/m") == "/m"
    assert command.env["VIRTUAL_ENV"] == "/opt/llm/env"


def test_uv_tells_the_environment_and_the_version():
    assert unwrapped("uv run --project /opt/p vllm").env == {"VIRTUAL_ENV": "/opt/p/.venv"}
    assert unwrapped("uvx vllm@0.20.2 serve").pins == {"vllm": "0.20.2"}
    assert unwrapped("uv run --with 'vllm[audio]==0.19.0' vllm serve").pins == {"vllm": "0.19.0"}


def test_a_container_can_be_found_again_by_its_client_and_name():
    command = unwrapped("docker --context big run --name llm --entrypoint sh image -c 'exec vllm'")
    assert (command.container_client, command.container_name) == (("docker", "--context", "big"), "llm")


def test_a_container_has_its_image_its_mounts_and_only_the_settings_passed_in():
    command = unwrapped(
        "docker run --init --name llm -p 1:8000 --ipc=host -v /data:/models:ro -v cache:/cache "
        "--mount type=bind,src=/fast,dst=/models/hot -e A=1 -eB --env=C vllm/vllm-openai:v0.20.2 --model /models/m",
        B="2",
        D="4",
    )
    assert (command.image, command.argv) == ("vllm/vllm-openai:v0.20.2", ("--model", "/models/m"))
    assert command.env == {"A": "1", "B": "2"}
    paths = [command.host_path(path) for path in ("/models/m", "/models/hot/m", "/models", "/modelsx", "/cache/m")]
    assert paths == ["/data/m", "/fast/m", "/data", None, None]
    assert not command.gpus_passed


@pytest.mark.parametrize(
    ("options", "cards"),
    [
        ("--gpus all", None),
        ("--gpus 2", "0,1"),
        ("--gpus '\"device=3,1\"'", "1,3"),
        ("--gpus device=GPU-abc", "GPU-abc"),
        ("--device nvidia.com/gpu=2 --device nvidia.com/gpu=4", "2,4"),
        ("--runtime nvidia -e NVIDIA_VISIBLE_DEVICES=5", "5"),
        ("--gpus '\"device=2,3\"' -e CUDA_VISIBLE_DEVICES=1", "3"),
        ("--device /dev/kfd --device /dev/dri", None),
    ],
)
def test_a_containers_gpus_are_numbered_as_on_the_host(options, cards):
    command = unwrapped(f"podman run {options} image", CUDA_VISIBLE_DEVICES="0")
    assert command.env.get("CUDA_VISIBLE_DEVICES") == cards
    assert command.gpus_passed


WORDS = "env sh -c uv run uvx -m docker -v -e --gpus : = -- - exec cd && ; | A=1 'x' python taskset --entrypoint ²"


@given(st.lists(st.lists(st.sampled_from(WORDS.split()), max_size=3).map(" ".join), max_size=8))
def test_no_command_raises(argv):
    command = unwrap(argv, {})
    assert command.argv or command.image or not argv
