import pytest

from rigfit.engines import installs
from tests.support.commands import rigfit
from tests.support.real_engine import llama_server, path_with_llama_server


@pytest.fixture(autouse=True)
def no_engine_on_path(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


def installed(version):
    """What the installer leaves behind, with the real program linked in."""
    folder = installs.home("llama.cpp") / f"{version}-cpu"
    with installs.filling(folder, {"version": version, "backend": "cpu"}):
        (folder / "bin").symlink_to(llama_server().parent)
    return folder


def test_with_no_engine_the_list_says_how_to_get_one():
    assert rigfit("engines", "--json").json == {"engines": []}
    assert "rigfit engines install" in rigfit("engines", "list").out


def test_the_one_on_path_is_listed_first_and_is_never_removed(monkeypatch):
    folder = installed("9222")
    monkeypatch.setenv("PATH", path_with_llama_server())
    assert [each["folder"] for each in rigfit("engines", "list", "--json").json["engines"]] == [None, str(folder)]
    assert [rigfit("engines", "remove", "llama.cpp").status for _ in range(2)] == [0, 1]
    assert (folder.exists(), llama_server().exists()) == (False, True)


def test_one_of_several_must_be_named():
    first, second = installed("1"), installed("2")
    assert rigfit("engines", "remove", "llama.cpp").status == 2
    assert rigfit("engines", "remove", "llama.cpp", "1-cpu").status == 0
    assert (first.exists(), second.exists()) == (False, True)


def test_installing_what_is_there_fetches_nothing():
    folder = installed("9222")
    outcome = rigfit("engines", "install", "llama.cpp=9222", "--hardware", "8GiB RAM", "--json")
    assert outcome.json["command"] == [str(folder / "bin" / "llama-server")]


def test_an_unknown_engine_is_a_usage_error_that_lists_the_known():
    outcome = rigfit("engines", "install", "sglang")
    assert (outcome.status, "llama.cpp" in outcome.err) == (2, True)


def test_a_ref_without_a_source_is_refused_rather_than_ignored():
    outcome = rigfit("engines", "install", "llama.cpp", "--ref", "v2")
    assert (outcome.status, "--source" in outcome.err) == (2, True)
