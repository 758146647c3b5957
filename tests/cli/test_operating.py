import json

from tests.support.commands import rigfit
from tests.support.gateway import gateway_process, standins


def test_a_gateway_on_this_machine_is_found_and_operated_with_its_own_key(tmp_path):
    config = {
        "apiKeys": ["sk-operating"],
        "hardware": "1GiB RAM",
        "routing": {"router": {"use": "memory"}},
        "models": standins("org/a", memory={"ram": "600MiB"}, aliases=["small"]),
    }
    with gateway_process(tmp_path, config) as served:
        assert "org/a is ready" in rigfit("load", "small").out
        assert "org/a 600 MiB" in rigfit("status").out
        assert "org/a is listening" in rigfit("logs", "org/a").out
        assert rigfit("unload", "small").status == 0
        assert json.loads(rigfit("status", "--json").out)["models"][0]["state"] == "stopped"

        mistyped = rigfit("load", "smal")
        assert mistyped.status == 1
        assert "small" in mistyped.err
        assert "wants an API key" in rigfit("status", "--url", served.url).err
    assert "No gateway answers" in rigfit("status", "--url", served.url).err


def test_a_mistyped_command_or_option_is_bad_usage_with_a_hint():
    command = rigfit("statsu")
    assert (command.status, command.err) == (2, "error: There is no command 'statsu'.\nDid you mean `rigfit status`?\n")
    option = rigfit("status", "--nope")
    assert option.status == 2
    assert "rigfit status --help" in option.err


def test_every_listed_command_has_help():
    from rigfit.cli.app import COMMANDS

    overview = rigfit("--help").out
    for name in (name for section in COMMANDS.values() for name in section):
        assert f"  {name} " in overview
        shown = rigfit(name, "--help")
        assert shown.status == 0
        assert f"rigfit {name}" in shown.out
