"""llama-swap's three routers, in which the operator says what may run together."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from rigfit.config.values import (
    CapacityRouter,
    Combinations,
    Config,
    Either,
    Group,
    GroupRouter,
    MatrixRouter,
    MemoryRouter,
)
from rigfit.scheduler.by_memory import ByMemory
from rigfit.scheduler.cover import Candidate, cheapest_cover, shortfalls
from rigfit.scheduler.question import Answer, Question, Rule

_DEFAULT_GROUP = "(default)"


def rule_for(config: Config) -> Rule:
    match config.router:
        case MemoryRouter():
            return ByMemory()
        case GroupRouter(groups):
            homes = {member: name for name, group in groups.items() for member in group.members}
            return GuestsAlone(ByGroups(groups, homes))
        case MatrixRouter(sets, evict_costs):
            return GuestsAlone(ByMatrix(sets, evict_costs))
        case CapacityRouter(pools):
            sizes = {model: entry.capacities for model, entry in config.models.items()}
            costs = {model: entry.evict_cost for model, entry in config.models.items()}
            return GuestsAlone(ByCapacity(pools, sizes, costs))


@dataclass(frozen=True)
class GuestsAlone:
    """The operator's rules say nothing of a guest, so a guest shares the machine with nobody."""

    rule: Rule

    def answer(self, question: Question) -> Answer:
        if question.guest:
            return Answer(tuple(resident.model for resident in question.residents), "the machine is on loan")
        guests = tuple(resident.model for resident in question.residents if resident.guest)
        if guests:
            return Answer(guests, "the machine is on loan")
        return self.rule.answer(question)


@dataclass(frozen=True)
class ByGroups:
    """One-directional, and asked even of a running model, as in llama-swap."""

    groups: Mapping[str, Group]
    homes: Mapping[str, str]

    def answer(self, question: Question) -> Answer:
        home = self.homes.get(question.target, _DEFAULT_GROUP)
        victims = tuple(resident.model for resident in question.residents if self._evicts(home, resident.model))
        return Answer(victims, f"the rules of group {home} keep them apart")

    def _evicts(self, home: str, model: str) -> bool:
        other_home = self.homes.get(model, _DEFAULT_GROUP)
        group, other = self.groups.get(home, Group()), self.groups.get(other_home, Group())
        return group.swap if home == other_home else group.exclusive and not other.persistent


@dataclass(frozen=True, eq=False)  # comparing the sets would walk a shared one once for every use
class ByMatrix:
    sets: Mapping[str, Combinations]
    evict_costs: Mapping[str, int]

    def answer(self, question: Question) -> Answer:
        if question.running or not question.residents:
            return Answer()
        running = [resident.model for resident in question.residents]
        relevant = frozenset((question.target, *running))
        known: dict[int, list[frozenset[str]]] = {}
        options = [
            self._keeping(combination, running, f"matrix set {name} has no room for them")
            for name, expression in self.sets.items()
            for combination in _project(expression, relevant, known)
            if question.target in combination
        ]
        alone = self._keeping(frozenset(), running, f"no matrix set holds {question.target}")
        return min(options, key=lambda option: option.cost, default=alone)

    def _keeping(self, combination: frozenset[str], running: list[str], reason: str) -> Answer:
        victims = tuple(model for model in running if model not in combination)
        return Answer(victims, reason, cost=sum(self.evict_costs.get(model, 1) for model in victims))


def _project(
    expression: Combinations, relevant: frozenset[str], known: dict[int, list[frozenset[str]]]
) -> list[frozenset[str]]:
    """The expression's combinations, in order, cut down to the relevant models so that the product stays small."""
    if isinstance(expression, str):
        return [relevant & {expression}]
    if id(expression) not in known:
        parts = [_project(part, relevant, known) for part in expression.parts]
        if isinstance(expression, Either):
            combinations = _maximal(combination for part in parts for combination in part)
        else:
            combinations = [frozenset()]
            for part in parts:
                combinations = _maximal(left | right for left in combinations for right in part)
        known[id(expression)] = combinations
    return known[id(expression)]


def _maximal(combinations: Iterable[frozenset[str]]) -> list[frozenset[str]]:
    distinct = list(dict.fromkeys(combinations))
    return [combination for combination in distinct if not any(combination < other for other in distinct)]


@dataclass(frozen=True)
class ByCapacity:
    pools: Mapping[str, int]
    sizes: Mapping[str, Mapping[str, int]]
    evict_costs: Mapping[str, int]

    def answer(self, question: Question) -> Answer:
        if question.running:
            return Answer()
        candidates = [
            Candidate(resident.model, self.sizes.get(resident.model, {}), self.evict_costs.get(resident.model, 0))
            for resident in question.residents
        ]
        short = shortfalls(self.pools, self.sizes.get(question.target, {}), (c.frees for c in candidates))
        answer = Answer(reason=", ".join(f"pool {pool} is {size} short" for pool, size in short.items()))
        cover = cheapest_cover(short, candidates)
        return replace(answer, victims=cover.models, cost=cover.cost) if cover else replace(answer, possible=False)
