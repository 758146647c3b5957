import json

import pytest

from rigfit.cli import main
from tests.support.gateway import gateway_process, standins


@pytest.fixture
def rigfit(capsys):
    def run(*words):
        with pytest.raises(SystemExit) as ended:
            main(words)
        return ended.value.code, *capsys.readouterr()

    return run


def test_a_gateway_on_this_machine_is_found_and_operated_with_its_own_key(tmp_path, rigfit):
    config = {
        "apiKeys": ["sk-operating"],
        "hardware": "1GiB RAM",
        "routing": {"router": {"use": "memory"}},
        "models": standins("org/a", memory={"ram": "600MiB"}, aliases=["small"]),
    }
    with gateway_process(tmp_path, config) as served:
        assert "org/a is ready" in rigfit("load", "small")[1]
        assert "org/a 600 MiB" in rigfit("status")[1]
        assert "org/a is listening" in rigfit("logs", "org/a")[1]
        assert rigfit("unload", "small")[0] == 0
        assert json.loads(rigfit("status", "--json")[1])["models"][0]["state"] == "stopped"

        status, _, error = rigfit("load", "smal")
        assert status == 1
        assert "small" in error
        assert "wants an API key" in rigfit("status", "--url", served.url)[2]
    assert "No gateway answers" in rigfit("status", "--url", served.url)[2]


def test_a_mistyped_command_or_option_is_bad_usage_with_a_hint(rigfit):
    assert rigfit("statsu")[::2] == (2, "error: There is no command 'statsu'.\nDid you mean `rigfit status`?\n")
    status, _, error = rigfit("status", "--nope")
    assert status == 2
    assert "rigfit status --help" in error


def test_every_listed_command_has_help(rigfit):
    from rigfit.cli.app import COMMANDS

    overview = rigfit("--help")[1]
    for name in (name for section in COMMANDS.values() for name in section):
        assert f"  {name} " in overview
        status, text, _ = rigfit(name, "--help")
        assert status == 0
        assert f"rigfit {name}" in text
