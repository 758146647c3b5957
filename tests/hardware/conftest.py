import pynvml
import pytest

from tests.hardware.rigs import NvmlLibrary, Tree


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path)


@pytest.fixture
def nvidia(tree, monkeypatch):
    """A Prober of `tree` that reaches the given cards through the real bindings."""

    def prober(*cards, **faults):
        monkeypatch.setattr(pynvml, "nvmlLib", NvmlLibrary(cards, **faults))
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        return tree.prober(pynvml)

    return prober
