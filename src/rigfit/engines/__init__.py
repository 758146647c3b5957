"""One subpackage per engine: flags, memory, log, install.

`engine` holds the protocol; `flags`, `pools` and `installs` are what the engines share. They know nothing of config
files, of each other, or of processes that serve.
"""

from collections.abc import Mapping

from rigfit.engines import llamacpp, vllm
from rigfit.engines.engine import Engine

__all__ = ["ENGINES"]

ENGINES: Mapping[str, Engine] = {engine.kind: engine for engine in (llamacpp.ENGINE, vllm.ENGINE)}
