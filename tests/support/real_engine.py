"""A real llama-server, put in the test cache by rigfit's own installer."""

import functools
import os
from pathlib import Path
from unittest import mock

from rigfit.engines.llamacpp import builds
from rigfit.hardware import Machine
from rigfit.memory import GIB, RAM, Pool
from rigfit.progress import unreported
from rigfit.wishes import EngineChoice
from tests.support.outside import CACHE

VERSION = "9222"


@functools.cache
def llama_server() -> Path:
    """Its siblings, such as llama-fit-params, lie beside it. The installer's lock makes parallel callers wait."""
    choice = EngineChoice("llama.cpp", "llama.cpp", version=VERSION)
    with mock.patch.dict(os.environ, RIGFIT_HOME=str(CACHE / "rigfit")):
        return Path(builds.install(choice, Machine(Pool(RAM, 8 * GIB)), unreported).command[0])
