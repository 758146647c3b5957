"""No container engine runs in the tests. The stand-in client leaves its container running when it is killed."""

import json
import shlex
import sys

import pytest

from rigfit.runtime import Refusal
from rigfit.store.ledger import ProcessId

CLIENT = """#!{python} -IS
import json, os, pathlib, signal, subprocess, sys, time

folder, (verb, *words) = pathlib.Path(__file__).with_name("containers"), sys.argv[1:]
folder.mkdir(exist_ok=True)
if verb == "run":
    record = folder / (words[words.index("--name") + 1] if "--name" in words else "0123abcd")
    if record.exists():
        sys.exit("Conflict. The container name is already in use")
    command = words[words.index("image") + 1 :]
    # As under a daemon, the container shares no parent, session or environment with its client.
    detach = ["sh", "-c", '"$@" >/dev/null 2>&1 & echo $!', "sh", *command]
    pid = int(subprocess.run(detach, env={{}}, start_new_session=True, stdout=subprocess.PIPE).stdout)
    record.write_text(json.dumps({{"pid": pid, "port": command[-1], "running": True}}))
    time.sleep(300)
elif verb == "ps":
    print(*(path.name for path in folder.iterdir() if words[-1] == "publish=" + json.loads(path.read_text())["port"]))
elif not (record := folder / words[-1]).exists():
    sys.exit("No such container")
elif verb == "inspect":
    state = json.loads(record.read_text())
    print(state["pid"] if "Pid" in words[1] else json.dumps(state["running"]))
elif verb == "stop":
    state = json.loads(record.read_text())
    os.kill(state["pid"], signal.SIGTERM)
    record.write_text(json.dumps(state | {{"running": False}}))
elif verb == "rm":
    record.unlink()
"""


def containerised(rig, client, options):
    program = rig.script(client, CLIENT.format(python=sys.executable))
    return f"{program} run {options} -p ${{PORT}}:${{PORT}} image {rig.engine('a')['cmd']}"


@pytest.mark.parametrize(
    ("client", "options", "in_shell"),
    [("docker", "--name x", False), ("podman", "--name x", True), ("docker", "", False)],
)
async def test_a_container_is_stopped_and_gone_so_that_it_can_start_again(rig, client, options, in_shell):
    command = containerised(rig, client, options)
    await rig.start({"a": {"cmd": f"sh -c {shlex.quote(command)}" if in_shell else command}, "b": rig.engine("b")})
    await rig.ask("a")
    await rig.ask("b")
    assert not list((rig.folder / "containers").iterdir())
    await rig.until(lambda: ProcessId.of(rig.journal("start")[0]["pid"]) is None)
    assert (await rig.ask("a"))["engine"] == "a"


async def test_somebody_elses_container_of_that_name_is_left_alone(rig):
    command = containerised(rig, "docker", "--name x")
    (rig.folder / "containers").mkdir()
    theirs = rig.folder / "containers" / "x"
    theirs.write_text(json.dumps({"pid": None, "port": "1", "running": True}))
    supervisor = await rig.start({"a": {"cmd": command}})
    with pytest.raises(Refusal, match="already in use"):
        await supervisor.acquire("a")
    assert json.loads(theirs.read_text())["running"]
