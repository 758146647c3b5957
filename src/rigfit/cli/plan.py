"""`rigfit plan`: the best command for a model, and what it needs."""

from dataclasses import replace
from typing import Annotated

from cyclopts import Parameter, validators

from rigfit.cli.plan_options import (
    EngineVersions,
    Hardware,
    Offline,
    entry_for,
    in_options,
    machine_from,
    versions_from,
    wish_from,
)
from rigfit.cli.shared_options import Json
from rigfit.cli.terminal import console, print_json
from rigfit.errors import UsageError


def command(
    *models: str,
    engine: str | None = None,
    context: str = "auto",
    concurrency: int = 1,
    kv_cache: str = "auto",
    offload: str = "auto",
    speculative: str | None = None,
    draft: str | None = None,
    devices: Annotated[str, Parameter(show_default=False)] = "",
    args: Annotated[str, Parameter(allow_leading_hyphen=True, show_default=False)] = "",
    port: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=65535))] = 8080,
    hardware: Hardware = None,
    engine_version: EngineVersions = None,
    offline: Offline = False,
    as_json: Json = False,
) -> int:
    """The best command for a model, and what it needs. Several models, or a repository of many quants, are ranked.

    Parameters
    ----------
    models
        GGUF files, checkpoint folders, org/repo or org/repo:QUANT.
    engine
        llama.cpp or vllm. By default it follows from the format and the hardware.
    context
        auto (up to 32768), max (all that fits), or a required number of tokens.
    concurrency
        How many requests run at once.
    kv_cache
        The cache's type: auto, or one that the engine knows, such as f16, q8_0 or fp8.
    offload
        What may go to RAM: auto, off, experts, or weights=14GiB,cache=16GiB.
    speculative
        off, auto, mtp, eagle3, dflash, dspark, draft or ngram; mtp:3 also sets the tokens to draft.
    draft
        The draft model for speculation.
    devices
        The GPUs to use, such as gpu0,gpu1.
    args
        The engine's own flags, in quotes. They are appended, and planned around.
    port
        The port in the printed command.
    """
    from rigfit.cli.plan_json import finding_json, plan_json
    from rigfit.inventory import Inventory
    from rigfit.planning.assembly import with_findings
    from rigfit.planning.printable import printable

    if not models:
        raise UsageError("Name a model to plan.", "For example: rigfit plan Qwen/Qwen3-8B --hardware 'RTX 3090'")
    wish = wish_from(
        models,
        engine=engine,
        context=context,
        concurrency=concurrency,
        kv_cache=kv_cache,
        offload=offload,
        speculative=speculative,
        draft=draft,
        devices=devices,
        args=args,
    )
    inventory = Inventory(
        hardware=machine_from(hardware), offline=offline, engine_versions=versions_from(engine_version)
    )
    ranked = inventory.rank([entry_for(replace(wish, candidates=(model,))) for model in dict.fromkeys(models)])
    plans = [printable(in_options(with_findings(plan, *inventory.findings)), port) for plan in ranked]
    if as_json:
        documents = [
            {"model": plan.reference, **plan_json(plan), "findings": list(map(finding_json, plan.findings))}
            for plan in plans
        ]
        print_json({"plans": documents})
    else:
        from rigfit.cli.fit_view import show_plan, show_ranking

        screen = console()
        if len(plans) > 1:
            show_ranking(plans, screen)
        show_plan(plans[0], inventory.machine, screen)
    return 0 if plans[0].fit and not plans[0].fails else 1
