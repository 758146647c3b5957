"""What a declared model could gain, tried out on the engine so that the flags and the price are real."""

from dataclasses import replace

from rigfit.engines.engine import Goal
from rigfit.errors import RigfitError
from rigfit.findings import note
from rigfit.memory import Fit, format_size
from rigfit.planning.advice import drafting
from rigfit.planning.experience import Appraisal
from rigfit.planning.plan import Plan
from rigfit.planning.speculation import known_losses
from rigfit.planning.words import new_flags
from rigfit.wishes import Speculation


def offer_speculation(plan: Plan, goal: Goal, appraisal: Appraisal) -> Plan:
    """Only MTP is offered unasked, because only it needs no second checkpoint and is trained with the model."""
    engine, situation, plain = appraisal.subject.engine, appraisal.subject.situation, appraisal.assessment
    if not situation.checkpoint.shape.mtp_layers or plain.fit.verdict == "no" or plain.speculation:
        return plan
    try:
        proposal = engine.propose(replace(goal, wish=replace(goal.wish, speculation=Speculation("mtp"))), situation)
    except RigfitError:  # this build cannot do it
        return plan
    drafted = proposal.assessment
    if drafted.fit.verdict == "no" or drafted.speculation is None:
        return plan
    losses = known_losses(drafting(situation, drafted, *drafted.speculation, goal.wish.concurrency))
    message = (
        "This checkpoint can draft its own tokens. `speculative: {method: mtp}` gives "
        f"`{new_flags(plan.launch.argv, proposal.argv)}`. {_price(plain.fit, drafted.fit)}"
        f"{f' It may lose here: {losses[0].evidence}.' if losses else ''}"
    )
    others = (
        finding for finding in plan.findings if finding.code != "speculation-available"
    )  # the engine's own has no flags
    return replace(plan, findings=(*others, note("speculation-available", message)))


def _price(before: Fit, after: Fit) -> str:
    if before.context and after.context and after.context < before.context:
        return f"The context would fall from {before.context:,} to {after.context:,} tokens."
    # An engine that fills a fixed budget uses no more in all, so its weights are compared too.
    used = sum(pool.used_bytes for pool in after.pools) - sum(pool.used_bytes for pool in before.pools)
    weights = sum(pool.weights_bytes for pool in after.pools) - sum(pool.weights_bytes for pool in before.pools)
    return f"It costs {format_size(max(used, weights, 0))} of memory, and no context."
