"""One look over the floor after an event: stop what is due, serve the queue, start what has room."""

from dataclasses import replace

from rigfit.scheduler import timing
from rigfit.scheduler.commands import Prepare, Start, Wake
from rigfit.scheduler.floor import Floor
from rigfit.scheduler.question import Answer, Resident
from rigfit.scheduler.slot import Phase, Slot

_PROGRESS = {
    Phase.CLEARING: "others to make room",
    Phase.STARTING: "the engine to load",
    Phase.DOZING: "the engine to finish going to sleep",
    Phase.STOPPING: "its previous process to stop",
}


class Turn:
    def __init__(self, floor: Floor) -> None:
        self.floor = floor
        self.draining: dict[str, str] = {}  # each model that takes no new requests, and for whose sake
        self.overdue: list[Slot] = []  # out of patience, and still blocked
        self.deadlines: list[float] = []

    def take(self) -> None:
        self._stop_what_is_due()
        if self.floor.waiting:
            for slot in sorted(self.floor.waiting.values(), key=self._rank):
                self._serve(slot)
        elif self.floor.wanted_back:
            self._bring_back()
        for slot in self.floor.present.values():
            if slot.phase is Phase.CLEARING and not slot.blockers:
                self._start(slot)

    def _stop_what_is_due(self) -> None:
        for slot in list(self.floor.present.values()):
            if slot.retiring and not slot.active:
                self.floor.stop(slot, "it left the config" if slot.removed else "its config changed")
            elif (expiry := slot.expiry) is not None and not self._before(expiry):
                self.floor.wanted_back.pop(slot.model, None)
                self.floor.stop(slot, f"it was idle for {self.floor.now - slot.idle_since:.0f} s")

    def _before(self, deadline: float) -> bool:
        """Whether the deadline is still to come, in which case there will be another Turn then."""
        if self.floor.now < deadline:
            self.deadlines.append(deadline)
        return self.floor.now < deadline

    def _rank(self, slot: Slot) -> tuple[int, float, int]:
        """By priority, then arrival; but whoever has waited `maxWait` goes first, or priority could starve it."""
        waiter = slot.oldest_waiter
        starved = self.floor.now >= waiter.since + self.floor.max_wait
        return (0, 0, waiter.request) if starved else (1, -slot.terms.priority, waiter.request)

    def _serve(self, slot: Slot) -> None:
        slot.waiting_for = self._obstacle(slot)
        if slot.waiting_for:
            return
        answer = self.floor.ask(slot)
        if not answer.possible:
            self._give_up(slot, answer)
            return
        if answer.victims:
            unwilling = [request for request, waiter in slot.waiters.items() if waiter.no_evict]
            self.floor.refuse(slot, "would-evict", f"loading it would evict {', '.join(answer.victims)}", unwilling)
            if not slot.waiters:
                return
        elif slot.phase is Phase.READY:
            self.floor.admit_all(slot)
            return
        slot.waiting_for = self._objection(slot, answer)
        if not slot.waiting_for:
            self._commit(slot, answer)

    def _obstacle(self, slot: Slot) -> str:
        """What the model waits for before its room is even in question."""
        if slot.phase in _PROGRESS:
            return _PROGRESS[slot.phase]
        if slot.retiring:
            return "its previous process to finish its requests"
        if slot.blockers:
            return _PROGRESS[Phase.CLEARING]
        if slot.phase is Phase.READY:
            if slot.model not in self.draining:
                return ""
            self._before(slot.oldest_waiter.since + self.floor.max_wait)
            return f"{self.draining[slot.model]} to have its turn"
        if self._before(slot.not_before):
            return "the pause after repeated crashes"
        return "" if self._prepared(slot) else "its plan, and any download"

    def _prepared(self, slot: Slot) -> bool:
        if slot.readiness == "stale":
            slot.readiness = "preparing"
            self.floor.commands.append(Prepare(slot.model, slot.terms.revision))
        return slot.readiness == "prepared"

    def _give_up(self, slot: Slot, answer: Answer) -> None:
        if slot.phase is Phase.ASLEEP:
            self.floor.stop(slot, "there is no room to wake it, so it starts afresh")
        else:
            self.floor.refuse(slot, "does-not-fit", answer.reason)

    def _objection(self, slot: Slot, answer: Answer) -> str:
        """Why the swap cannot be made yet."""
        victims = [self.floor.slots[model] for model in answer.victims]
        since = slot.oldest_waiter.since
        patient = self._before(since + timing.patience(slot, victims, self.floor.max_wait))
        ahead = next((other for other in self.overdue if self._hinders(slot, answer, other)), None)
        if ahead:
            self._before(since + self.floor.max_wait)
            return f"{ahead.model} to have its turn"
        if busy := [victim.model for victim in victims if victim.busy]:
            if not patient:
                # The set only grows: the Rule's choice may shift from turn to turn, and then nobody would drain.
                slot.draining.update(answer.victims)
                self.draining.update(dict.fromkeys(slot.draining, slot.model))
                self.overdue.append(slot)
            return f"{', '.join(busy)} to finish"
        if patient and self._before(max((timing.held_until(victim, since) for victim in victims), default=0)):
            return f"a follow-up request to {', '.join(answer.victims)}"
        return ""

    def _hinders(self, slot: Slot, answer: Answer, overdue: Slot) -> bool:
        """Whether this swap would put something new in the overdue model's way."""
        if overdue.model in answer.victims:
            return True
        newcomer = replace(self.floor.resident(slot, self.floor.placement(slot, answer).claim), busy=True)
        others = [r for r in _after(answer, self.floor.residents(overdue)) if r.model != slot.model]
        afterwards = self.floor.ask(overdue, [*others, newcomer])
        return not afterwards.possible or not overdue.draining.issuperset(afterwards.victims)

    def _commit(self, slot: Slot, answer: Answer) -> None:
        floor = self.floor
        others = floor.others(slot)
        leaving = [other for other in others if other.leaving]
        present = _after(answer, tuple(floor.resident(other, other.held_claim) for other in others))
        if slot.phase is Phase.STOPPED:
            slot.chosen, slot.placement = answer.placement, floor.placement(slot, answer)
        if slot.phase is not Phase.READY:
            slot.enter(Phase.CLEARING, floor.now)
            floor.present[slot.model] = slot
        slot.blockers = set(answer.victims)
        if leaving and ((beside := floor.ask(slot, present)).victims or not beside.possible):
            slot.blockers.update(other.model for other in leaving)
        slot.draining.clear()
        slot.waiting_for = _PROGRESS[Phase.CLEARING]
        floor.wanted_back.pop(slot.model, None)
        for model in answer.victims:
            leave = floor.put_to_sleep if model in answer.sleepers else floor.stop
            leave(floor.slots[model], f"evicted for {slot.model}: {answer.reason}")
            floor.want_back(floor.slots[model])

    def _bring_back(self) -> None:
        """Reload the preferred models that evict nobody, while the machine is otherwise at rest."""
        if any(slot.phase not in (Phase.READY, Phase.ASLEEP) for slot in self.floor.present.values()):
            return
        for slot in self.floor.wanted_back.values():
            if slot.phase is Phase.READY or self._before(slot.not_before):
                continue
            answer = self.floor.ask(slot)
            if answer.victims or not answer.possible:
                slot.readiness = "stale" if slot.readiness == "prepared" else slot.readiness
            elif self._prepared(slot):
                self._commit(slot, answer)
                return

    def _start(self, slot: Slot) -> None:
        slot.enter(Phase.STARTING, self.floor.now)
        slot.readiness = "stale"
        slot.waiting_for = _PROGRESS[Phase.STARTING] if slot.waiters else ""
        self.floor.commands.append(Wake(slot.model) if slot.dormant else Start(slot.model, slot.chosen))


def _after(answer: Answer, residents: tuple[Resident, ...]) -> list[Resident]:
    """Who is left once the victims have gone or fallen asleep."""
    return [
        replace(resident, claim=resident.sleeping_claim) if resident.model in answer.sleepers else resident
        for resident in residents
        if resident.model not in answer.victims or resident.model in answer.sleepers
    ]
