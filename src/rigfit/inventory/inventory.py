"""Gathers what planning needs on one host, fetches what is missing, and records what launches show."""

import os
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import MappingProxyType

from rigfit.checkpoints import MissingModel, convert, download
from rigfit.config.values import Config, Entry, Host
from rigfit.engines import ENGINES
from rigfit.engines.engine import Build, Diagnosis, Situation
from rigfit.errors import RigfitError, UsageError
from rigfit.files import read_written_text, state_dir
from rigfit.findings import Finding, error, note, warning
from rigfit.hardware import Machine, probe
from rigfit.inventory.builds import Builds
from rigfit.inventory.candidates import Candidate, gather
from rigfit.inventory.records import Records
from rigfit.inventory.shelf import Shelf, locate
from rigfit.memory import Claim, Launch, Observation
from rigfit.planning import Plan
from rigfit.planning.assembly import assemble, assumptions, finish, with_findings
from rigfit.planning.commands import Recognised, Subject, as_mapping, recognise, subject_of
from rigfit.planning.declared import Attempt, goal_key, plan_declared
from rigfit.planning.devices import is_device_setting, narrowed
from rigfit.planning.experience import appraise, launch_key, observe, predict
from rigfit.planning.opaque import observe_opaque, plan_opaque, unrecognised
from rigfit.planning.ranking import rank
from rigfit.planning.span import join, plan_span
from rigfit.progress import Report
from rigfit.store.ledger import living_pids
from rigfit.wishes import Wish


class Inventory:
    """A snapshot: the machine, headers and engines are each looked at once. Make a new one to look again.

    `elsewhere` says that `host` may not be this machine, so that its engines are not sought here. `others` are
    the machines of other hosts, for models that span them, in place of what the config says of those.
    """

    def __init__(
        self,
        config: Config = Config(),  # noqa: B008 (frozen)
        *,
        host: str | None = None,
        hardware: Machine | None = None,
        offline: bool = False,
        engine_versions: Mapping[str, str] = MappingProxyType({}),
        elsewhere: bool = False,
        others: Mapping[str, Machine] = MappingProxyType({}),
    ) -> None:
        if host is not None and host not in config.hosts:
            raise UsageError(
                f"The config has no host {host!r}.", f"Its hosts are: {', '.join(config.hosts) or 'none'}."
            )
        settings = config.hosts[host] if host else Host()
        self.host = host
        self._elsewhere = elsewhere
        self._others = {**{name: host.hardware for name, host in config.hosts.items() if host.hardware}, **others}
        self._described = hardware or settings.hardware or config.hardware
        self._conversations = str(state_dir() / "conversations") if config.conversation_cache_bytes else None
        self._shelf = Shelf(offline)
        self._builds = Builds({**config.engines, **settings.engines}, engine_versions, elsewhere)
        self._records = Records()

    @cached_property
    def machine(self) -> Machine:
        return self._described or probe(living_pids())

    @property
    def findings(self) -> list[Finding]:
        """What concerns no one model. Ask after planning, which is when the store is read."""
        found = assumptions(self.machine)
        if self._elsewhere and self.machine.probed:
            message = (
                f"{self.host} has no `hardware:`, so it is taken to be like this machine. "
                "Paste in what `rigfit hardware --json` prints there."
            )
            found.append(note("hardware-assumed", message))
        return [*self._records.findings, *(replace(finding, host=self.host) for finding in found)]

    def plan(self, entry: Entry) -> Plan:
        """Fetches nothing. A model's own trouble becomes a Finding."""
        if entry.wish:
            plan = self._ranked(entry, entry.wish)[0][0]
        elif entry.argv:
            plan = self._plan_written(entry)
        else:
            plan = Plan(entry.id, Launch(()))
        return finish(plan, entry, self.machine, self.host)

    def rank(self, entries: Sequence[Entry]) -> tuple[Plan, ...]:
        """A plan for each candidate of these declared entries, best first. Raises when none can be planned."""
        wishes = [(entry, entry.wish) for entry in entries if entry.wish]
        outcomes = [(entry, *pair) for entry, wish in wishes for pair in self._ranked(entry, wish)]
        if not any(plan.fit for _, plan, _ in outcomes):
            _usable(outcomes[0][2])
        return rank([finish(plan, entry, self.machine, self.host) for entry, plan, _ in outcomes], wishes[0][1])

    def prepare(self, entry: Entry, report: Report) -> Plan:
        """Install, download and convert what a declared entry lacks. Nothing is fetched for a plan that cannot fit."""
        while entry.wish:
            plan, outcome = self._ranked(entry, entry.wish)[0]
            candidate = _usable(outcome)
            plan = finish(plan, entry, self.machine, self.host)
            if (plan.fit and plan.fit.verdict == "no") or not self._fetch_next(candidate, report):
                make_folders(plan)
                return plan
        return self.plan(entry)

    def pull(self, entry: Entry, report: Report) -> Plan:
        """`prepare`, and also the hub models that a written command would fetch as it starts."""
        if entry.kind == "written" and (command := self._recognise(entry)) and command.invocation.image is None:
            situation = self._written_subject(command)[0].situation
            for checkpoint in filter(None, (situation.checkpoint, situation.draft)):
                if checkpoint.path is None:
                    self._shelf.remember(download(checkpoint, report))
        return self.prepare(entry, report)

    def engine_of(self, entry: Entry, kind: str, report: Report) -> Build:
        """For a host that runs only a worker, and needs no weights. It is installed if it must be."""
        name = entry.wish.engine if entry.wish and entry.wish.engine else kind
        if not (supply := self._builds.supply(name, self.machine)).present:
            self._builds.install(supply, self.machine, report)
        return self._builds.supply(name, self.machine).build

    def engine_programs(self) -> dict[str, tuple[str, ...]]:
        """Of the declared entries that have been planned, by the engine's name."""
        return self._builds.programs()

    def subject(self, entry: Entry, launch: Launch | None = None) -> Subject:
        """An entry's command, or another launch of it, as its engine sees it. Raises for an opaque command."""
        if entry.wish:
            plan, outcome = self._outcome_for(entry, entry.wish, launch)
            candidate, launch = _usable(outcome), launch or plan.launch
            return subject_of(candidate.supply.engine, launch.argv, launch.env, self._situation(entry, candidate))
        command = self._recognise(replace(entry, argv=launch.argv, env=launch.env) if launch else entry)
        if command is None:
            raise RigfitError(f"{entry.id} runs no engine that rigfit knows.", f"It knows {' and '.join(ENGINES)}.")
        return self._written_subject(command)[0]

    def learn(
        self, entry: Entry, launch: Launch, log_lines: Sequence[str], used: Claim, load_seconds: float | None
    ) -> None:
        """Record a launch that became ready. `used` is what its processes held then."""
        try:
            subject = self.subject(entry, launch)
            seen = observe(entry.id, subject, subject.engine.read_log(log_lines), used, time.time())
            attempt = self._attempt(entry, launch, subject, worked=True)
        except RigfitError:
            seen, attempt = observe_opaque(entry, self.machine, used, time.time()), None
        self._records.add(replace(seen, load_seconds=load_seconds), attempt)

    def learn_from_failure(self, entry: Entry, launch: Launch, log_lines: Sequence[str]) -> None:
        """Record a launch that ran out of memory. Any other failure says nothing about memory, and is ignored."""
        diagnosis = self.diagnose(log_lines)
        if diagnosis is None or not diagnosis.out_of_memory:
            return
        try:
            subject = self.subject(entry, launch)
            key = launch_key(subject.situation, predict(subject))
        except RigfitError:  # an opaque command has nothing to lower
            return
        seen = Observation(entry.id, key, time.time(), out_of_memory=True)
        self._records.add(seen, self._attempt(entry, launch, subject, worked=False))

    def diagnose(self, log_lines: Sequence[str]) -> Diagnosis | None:
        found = [diagnosis for engine in ENGINES.values() if (diagnosis := engine.diagnose(log_lines))]
        return max(found, key=lambda diagnosis: diagnosis.out_of_memory, default=None)

    def _environment(self, entry: Entry) -> dict[str, str]:
        """What the entry's process would inherit. This shell's choice of GPUs says nothing of a described machine."""
        inherited = {
            name: value for name, value in os.environ.items() if self.machine.probed or not is_device_setting(name)
        }
        return {**inherited, **as_mapping(entry.env)}

    def _recognise(self, entry: Entry) -> Recognised | None:
        return recognise(entry.argv, self._environment(entry))

    def _written_subject(self, command: Recognised) -> tuple[Subject, tuple[str, ...]]:
        """With the files that it reads."""
        engine, invocation = command.engine, command.invocation
        files = []
        if settings_file := engine.inputs(invocation).settings_file:
            files.append(locate(settings_file, command.unwrapped))
            invocation = engine.with_settings(invocation, read_written_text(Path(files[0])))
        checkpoint, draft = self._shelf.named_by(engine.inputs(invocation), command.unwrapped)
        situation = Situation(checkpoint, self.machine, self._builds.run_by(command, self.machine)[0], draft)
        return Subject(engine, invocation, situation), (*files, *_files(situation))

    def _plan_written(self, entry: Entry) -> Plan:
        command = self._recognise(entry)
        if command is None:
            return plan_opaque(entry, self.machine, self._records.observations, [unrecognised(entry)])
        build, findings = self._builds.run_by(command, self.machine)
        try:
            subject, files = self._written_subject(command)
            plan = assemble(entry.id, entry.argv, entry.env, appraise(entry.id, subject, self._records.observations))
        except RigfitError as failure:
            findings = [self._trouble(failure), *command.engine.lint(command.invocation, build), *findings]
            plan = plan_opaque(entry, self.machine, self._records.observations, findings)
            return replace(plan, engine=command.engine.kind, engine_version=build.version)
        if plan.gpus and not command.unwrapped.gpus_passed:
            message = "The container is given no GPU. Add --gpus or --device, unless its default runtime passes them."
            findings = [*findings, warning("container-without-gpu", message)]
        return replace(with_findings(plan, *findings), files=files)

    def _ranked(self, entry: Entry, wish: Wish) -> list[tuple[Plan, Candidate | RigfitError]]:
        references = self._shelf.expand(wish.candidates)
        outcomes = {reference: self._plan_candidate(entry, wish, reference) for reference in references}
        plans = rank([plan for plan, _ in outcomes.values()], wish)
        return [(plan, outcomes[plan.reference or ""][1]) for plan in plans]

    def _plan_candidate(self, entry: Entry, wish: Wish, reference: str) -> tuple[Plan, Candidate | RigfitError]:
        try:
            candidate = gather(reference, wish, self._shelf, self._builds, self.machine)
            situation, supply = self._situation(entry, candidate), candidate.supply
            if entry.span:
                plan = plan_span(entry, wish, supply.engine, situation, join(self._spanned(entry)))
            else:
                past = self._records.past(entry.id)
                plan = plan_declared(entry, wish, supply.engine, situation, past, self._conversations)
        except RigfitError as failure:
            is_wrong = isinstance(failure, UsageError)
            finding = error("impossible-setting", _sentence(failure)) if is_wrong else self._trouble(failure)
            return Plan(entry.id, Launch(()), findings=(finding,), reference=reference), failure
        findings = self._builds.caveats(supply)
        if supply.trouble and not self._elsewhere:
            findings.append(warning("engine-missing", _sentence(supply.trouble)))
        plan = replace(plan, reference=reference, missing=candidate.missing, files=_files(situation))
        return with_findings(plan, *findings), candidate

    def _spanned(self, entry: Entry) -> dict[str, Machine]:
        if unknown := [host for host in entry.span[1:] if host not in self._others]:
            remedy = "A running gateway asks it. For `rigfit check`, give that host a `hardware:` key."
            raise RigfitError(f"{entry.id} spans {unknown[0]}, whose hardware is not known.", remedy)
        return {entry.span[0]: self.machine, **{host: self._others[host] for host in entry.span[1:]}}

    def _outcome_for(self, entry: Entry, wish: Wish, launch: Launch | None) -> tuple[Plan, Candidate | RigfitError]:
        """The candidate that a launch ran, which may no longer be the best."""
        ranked = self._ranked(entry, wish)
        ran = launch.key.checkpoint if launch and launch.key else None
        return next((pair for pair in ranked if (key := pair[0].launch.key) and key.checkpoint == ran), ranked[0])

    def _situation(self, entry: Entry, candidate: Candidate) -> Situation:
        environment = self._environment(replace(entry, env=(*candidate.supply.build.env, *entry.env)))
        machine = narrowed(self.machine, entry.wish.devices if entry.wish else (), environment)
        draft = candidate.draft.served if candidate.draft else None
        return Situation(candidate.model.served, machine, candidate.supply.build, draft)

    def _fetch_next(self, candidate: Candidate, report: Report) -> bool:
        """One thing at a time, because each may change the plan: a real build may accept other flags."""
        if not candidate.supply.present:
            self._builds.install(candidate.supply, self.machine, report)
            return True
        for material in (material for material in candidate.materials if material.missing):
            if material.source.path is None:
                self._shelf.remember(download(material.source, report))
            else:
                convert(material.source, report)
            return True
        return False

    def _attempt(self, entry: Entry, launch: Launch, subject: Subject, worked: bool) -> Attempt | None:
        if entry.wish is None:
            return None
        plan = self._outcome_for(entry, entry.wish, launch)[0]
        goal = goal_key(entry, subject.situation, self._conversations)
        attempt = Attempt(goal, worked, launch.argv, launch.env, predict(subject).fit.context)
        if plan.launch.argv == launch.argv:  # it may have run as an alternative, on other cards than the reasons name
            lowered = next((f.message for f in plan.findings if f.code == "lowered-after-out-of-memory"), None)
            attempt = replace(attempt, env=plan.launch.env, reasons=plan.reasons, lowered=lowered)
        return attempt

    def _trouble(self, failure: RigfitError) -> Finding:
        if not isinstance(failure, MissingModel):
            return warning("cannot-plan", _sentence(failure))
        if self._elsewhere:
            message = f"{failure.cause} If the files are on {self.host}, run `rigfit check` there to see the fit."
            return warning("model-on-another-host", message)
        return warning("model-missing", _sentence(failure))


def make_folders(plan: Plan) -> None:
    """llama-server refuses a folder for its slots that does not exist. They hold prompts, so they are private."""
    if plan.conversations_dir and not plan.missing and plan.fit and plan.fit.verdict != "no":
        folder = Path(plan.conversations_dir)
        with suppress(OSError):  # the engine's own complaint will name the folder
            folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            folder.mkdir(0o700, exist_ok=True)


def _usable(outcome: Candidate | RigfitError) -> Candidate:
    if isinstance(outcome, RigfitError):
        raise outcome
    return outcome


def _sentence(failure: RigfitError) -> str:
    return " ".join(str(failure).splitlines())


def _files(situation: Situation) -> tuple[str, ...]:
    checkpoint, build = situation.checkpoint, situation.build
    program = shutil.which(build.command[0]) if build.command and not build.assumed else None
    parts = (checkpoint, checkpoint.projector, situation.draft)
    return tuple(filter(None, (program, *(part.path for part in parts if part))))
