"""Real configs and edge cases, against what llama-swap v250 made of them."""

import json

import pytest

from rigfit.config import GroupRouter, load_config, parse_config, with_port
from rigfit.config.matrix import natural_order
from rigfit.errors import ConfigError
from tests.support.outside import PUBLIC_DATA, needs_public_data

pytestmark = needs_public_data
CONFIGS = sorted(PUBLIC_DATA.glob("llama-swap-configs/*.yaml"))
CASES = [case for path in PUBLIC_DATA.glob("llama-swap-edge-cases.json") for case in json.loads(path.read_text())]
DEPARTURES = {"numeric-model-id"}


def as_recorded(config):
    recorded = {
        "models": {entry.id: entry_as_recorded(entry) for entry in config.models.values()},
        "healthCheckTimeout": config.health_check_timeout,
        "preload": list(config.preload),
    }
    if isinstance(config.router, GroupRouter):
        groups = {
            name: {"members": list(group.members)}
            | {flag: getattr(group, flag) for flag in ("swap", "exclusive", "persistent")}
            for name, group in config.router.groups.items()
        }
        return recorded | {"router": "group", "groups": groups}
    order = sorted(config.router.sets, key=natural_order)  # recorded before referenced sets are moved up
    return recorded | {"router": "matrix", "matrixSetOrder": order, "evictCosts": config.router.evict_costs}


def entry_as_recorded(entry):
    def filled(words):
        return [with_port(word, entry.port) for word in words]

    when_set = {
        "stopArgv": filled(entry.stop_argv),
        "metadata": entry.metadata,
        "unlisted": entry.unlisted,
        "useModelName": entry.use_model_name,
        "concurrencyLimit": entry.concurrency_limit,
        "stripParams": list(entry.filters.strip_params),
        "setParams": entry.filters.set_params,
        "setParamsByID": entry.filters.set_params_by_id,
    }
    return {
        "argv": filled(entry.argv) or None,
        "env": filled(entry.env),
        "proxy": with_port(entry.proxy, entry.port),
        "checkEndpoint": with_port(entry.check_endpoint, entry.port),
        "aliases": sorted(entry.aliases),
        "ttl": entry.ttl,
        "unloadTimeout": entry.unload_timeout,
    } | {name: value for name, value in when_set.items() if value}


def comparable(expected):
    for group in expected.get("groups", {}).values():
        group["members"] = group["members"] or []
    return expected


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_a_real_config_resolves_as_recorded(path):
    expected = json.loads(path.with_suffix(".expected.json").read_text())
    config = load_config(path, environ=expected.pop("environment"))
    assert as_recorded(config) == comparable(expected)


@pytest.mark.parametrize("case", [case for case in CASES if case["name"] not in DEPARTURES], ids=lambda c: c["name"])
def test_an_edge_case_resolves_as_recorded(case):
    if "error" in case["expected"]:
        with pytest.raises(ConfigError) as raised:
            parse_config(case["yaml"], environ=case.get("environment", {}))
        assert raised.value.line and raised.value.remedy
    else:
        config = parse_config(case["yaml"], environ=case.get("environment", {}))
        assert as_recorded(config) == comparable(case["expected"])
