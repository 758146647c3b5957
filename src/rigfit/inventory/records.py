"""What planning remembers between runs, kept in the store."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property

from rigfit.memory import Observation
from rigfit.planning.declared import Attempt, Past
from rigfit.store import default_store

_ATTEMPT = "launch"


class Records:
    def past(self, model: str) -> Past:
        return Past(self.observations, self._history[1].get(model, ()))

    @property
    def observations(self) -> tuple[Observation, ...]:
        return self._history[0]

    def add(self, observation: Observation, attempt: Attempt | None = None) -> None:
        with default_store() as store:
            store.observations.add(observation)
            if attempt:
                store.results.add(_ATTEMPT, observation.model, observation.key.build, asdict(attempt))
        vars(self).pop("_history", None)

    @cached_property
    def _history(self) -> tuple[tuple[Observation, ...], dict[str, list[Attempt]]]:
        """Oldest first."""
        attempts = defaultdict(list)
        with default_store(create=False) as store:
            for result in reversed(store.results.find(_ATTEMPT)):
                with suppress(TypeError):  # written by another version
                    attempts[result.model].append(Attempt(**result.document))
            return store.observations.recent()[::-1], attempts
