"""`rigfit check`: each entry's final command, its fit, and findings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from rigfit.cli.plan_json import finding_json, plan_json
from rigfit.cli.plan_options import EngineVersions, Hardware, Offline, machine_from, versions_from
from rigfit.cli.shared_options import Json
from rigfit.cli.terminal import console, print_json
from rigfit.config import Config, Entry, load_config, mask, with_port
from rigfit.errors import UsageError
from rigfit.inventory import host_findings, inventories, learn_from_log, make_folders, place
from rigfit.planning import Plan
from rigfit.planning.printable import masked, printable

Placed = Mapping[str | None, Plan]


def command(
    config: Path | None = None,
    *,
    config_dir: Path | None = None,
    model: str | None = None,
    log: Path | None = None,
    show_secrets: Annotated[bool, Parameter(help="Print keys and tokens as they are.")] = False,
    hardware: Hardware = None,
    engine_version: EngineVersions = None,
    offline: Offline = False,
    as_json: Json = False,
) -> int:
    """Each entry's final command, its fit, and findings. Starts no model.

    Parameters
    ----------
    config
        The config file: rigfit's or llama-swap's. Default: config.yaml.
    config_dir
        A folder of further config files.
    model
        Check only this model.
    log
        An engine's log of one of these models. Its figures replace the prediction, from now on.
    """
    loaded = load_config(config or (None if config_dir else Path("config.yaml")), config_dir)
    entries = [entry_named(loaded, model)] if model else list(loaded.models.values())
    versions = versions_from(engine_version)
    hosts = inventories(loaded, hardware=machine_from(hardware), offline=offline, engine_versions=versions)
    learned = []
    if log:
        served = [(entry, hosts[next(iter(place(entry, hosts)))]) for entry in entries]
        learned = learn_from_log(log, served, insist=model is not None)

    secrets = frozenset[str]() if show_secrets else loaded.secrets
    placed = {
        entry.id: {host: printable(plan, entry.port, secrets) for host, plan in place(entry, hosts).items()}
        for entry in entries
    }
    general = [masked(finding, secrets) for finding in (*loaded.findings, *host_findings(hosts), *learned)]
    plans = [plan for by_host in placed.values() for plan in by_host.values()]
    for plan in plans if not loaded.hosts else ():
        make_folders(plan)  # so that the printed command runs as it is
    findings = [*general, *(finding for plan in plans for finding in plan.findings)]
    if as_json:
        models = {entry.id: _entry_json(entry, placed[entry.id], secrets) for entry in entries}
        print_json({"models": models, "findings": list(map(finding_json, findings))})
    else:
        from rigfit.cli.check_view import show_check

        show_check(placed, {host: inventory.machine for host, inventory in hosts.items()}, general, console())
    return int(any(plan.fails for plan in plans))


def entry_named(config: Config, name: str) -> Entry:
    entry = config.entry(name)
    if entry is None:
        import difflib

        nearest = difflib.get_close_matches(name, [*config.models, *config.aliases], cutoff=0)
        raise UsageError(f"The config has no model {name!r}.", f"The nearest are: {', '.join(nearest) or 'none'}.")
    return entry


def _entry_json(entry: Entry, placed: Placed, secrets: frozenset[str]) -> dict[str, Any]:
    proxy = entry.proxy if entry.port is None else with_port(entry.proxy, entry.port)
    on_hosts = {host: {"model": plan.reference, **plan_json(plan)} for host, plan in placed.items()}
    return {
        **next(iter(on_hosts.values())),
        "kind": entry.kind,
        "proxy": mask(proxy, secrets),
        "aliases": sorted(entry.aliases),
        "ttl": entry.ttl,
        **({} if None in placed else {"hosts": on_hosts}),
    }
