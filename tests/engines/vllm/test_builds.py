"""Finding and installing, with the real uv and a tiny package that is named vllm."""

import json
import os
import zipfile

import pytest

from rigfit.engines.engine import Invocation
from rigfit.engines.vllm import ENGINE
from rigfit.errors import RigfitError, UsageError
from rigfit.hardware import describe
from rigfit.progress import unreported
from rigfit.wishes import EngineChoice

NVIDIA = describe("RTX 3090")
SOURCES = {
    "vllm/__init__.py": "def main(): pass",
    "vllm/envs.py": 'variables = {\n    "VLLM_ENABLE_PCIE_ALLREDUCE": lambda: 0,\n}',
    "vllm/engine/arg_utils.py": 'group.add_argument(\n "--forked", "-f", type=int)',
}


def files_of(version):
    record = f"vllm-{version}.dist-info"
    return SOURCES | {
        f"{record}/METADATA": f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n",
        f"{record}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{record}/entry_points.txt": "[console_scripts]\nvllm = vllm:main\n",
        f"{record}/RECORD": "",
    }


@pytest.fixture
def environment(tmp_path):
    for name, text in (files_of("0.20.2+rocm7") | {"instanttensor-1.0.dist-info/METADATA": ""}).items():
        path = tmp_path / "env/lib/python3.12/site-packages" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (tmp_path / "env/bin").mkdir()
    (tmp_path / "env/bin/vllm").touch(0o755)
    return tmp_path / "env"


@pytest.fixture
def index(tmp_path, monkeypatch):
    """The settings with which uv sees two releases and nothing else."""
    for version in ("0.20.2", "0.33.0"):
        with zipfile.ZipFile(tmp_path / f"vllm-{version}-py3-none-any.whl", "w") as wheel:
            for name, text in files_of(version).items():
                wheel.writestr(name, text)
    monkeypatch.setattr("rigfit.engines.vllm.install._WHEELS_BYTES", 1)
    return (f"UV_FIND_LINKS={tmp_path}", "UV_OFFLINE=1", f"UV_CACHE_DIR={tmp_path / 'cache'}")


def test_an_environment_is_read_from_a_path_or_from_virtual_env(environment):
    build = ENGINE.inspect(Invocation((str(environment / "bin/vllm"), "serve"), ()))
    assert (build.version, build.backend, build.packages) == ("0.20.2+rocm7", "rocm", {"instanttensor"})
    assert ENGINE.inspect(Invocation(("python",), (), {"VIRTUAL_ENV": str(environment)})).identity == build.identity
    assert ENGINE.inspect(Invocation(("python",), (), {"VIRTUAL_ENV": str(environment / "gone")})) is None


def test_an_active_environment_without_vllm_leaves_it_to_path(environment, tmp_path):
    (tmp_path / "links/bin").mkdir(parents=True)
    (tmp_path / "links/bin/vllm").symlink_to(environment / "bin/vllm")
    env = {"VIRTUAL_ENV": str(tmp_path / "other"), "PATH": str(tmp_path / "links/bin")}
    assert ENGINE.inspect(Invocation(("vllm", "serve"), (), env)).version == "0.20.2+rocm7"


def test_an_editable_install_is_read_where_its_source_lies(environment, tmp_path):
    packages, checkout = environment / "lib/python3.12/site-packages", tmp_path / "my fork"
    checkout.mkdir()
    (packages / "vllm").rename(checkout / "vllm")
    origin = {"url": checkout.as_uri(), "dir_info": {"editable": True}}
    (packages / "vllm-0.20.2+rocm7.dist-info/direct_url.json").write_text(json.dumps(origin))
    assert ENGINE.inspect(Invocation((str(environment / "bin/vllm"),), ())).flags == {"--forked"}


def test_the_environments_ninja_is_put_on_path_unless_one_is_there(environment, tmp_path):
    (environment / "bin/ninja").touch(0o755)
    bare, active = str(tmp_path), f"{environment / 'bin'}{os.pathsep}{tmp_path}"
    for path in (bare, active):
        choice = EngineChoice("vllm", "vllm", (str(environment / "bin/vllm"),), env=("A=1", f"PATH={path}"))
        assert ENGINE.find(choice, NVIDIA).env == ("A=1", f"PATH={active}")


def test_a_fork_is_judged_by_its_own_source(environment):
    invocation = Invocation(
        (str(environment / "bin/vllm"),), ("m", "--forked", "1"), {"VLLM_ENABLE_PCIE_ALLREDUCE": "1"}
    )
    assert ENGINE.lint(invocation, ENGINE.inspect(invocation)) == ()


@pytest.mark.parametrize(
    ("image", "version"),
    [
        ("vllm/vllm-openai:v0.20.2", "0.20.2"),
        ("rocm/vllm:rocm7.0.0_vllm_0.11.2_20251210", "0.11.2"),
        ("registry.example:5000/vllm-openai:latest", None),
        ("nvidia/vllm:25.09-py3", None),
    ],
)
def test_an_image_tag_gives_the_version(image, version):
    assert getattr(ENGINE.inspect(Invocation((), (), image=image)), "version", None) == version


def test_nonsense_for_a_version_is_a_usage_error():
    with pytest.raises(UsageError, match="not a version"):
        ENGINE.assume("newest")


def test_a_configured_wrapper_is_taken_at_its_word_and_a_missing_one_is_an_error():
    build = ENGINE.find(EngineChoice("mine", "vllm", ("env", "A=1", "start-it"), "0.25.1"), NVIDIA)
    assert (build.command, build.version) == (("env", "A=1", "start-it"), "0.25.1")
    with pytest.raises(RigfitError, match="not a program"):
        ENGINE.find(EngineChoice("mine", "vllm", ("/nowhere/vllm",)), NVIDIA)


def test_releases_install_side_by_side_and_are_found_again(index):
    old, new = (EngineChoice("vllm", "vllm", version=version, env=index) for version in ("0.20.2", "0.33.0"))
    assert ENGINE.find(old, NVIDIA) is None
    builds = [ENGINE.install(choice, NVIDIA, unreported) for choice in (old, new)]
    assert [build.version for _, build in ENGINE.installed()] == ["0.20.2", "0.33.0"]
    assert [ENGINE.find(choice, NVIDIA) for choice in (old, new)] == builds


def test_a_failed_install_quotes_uv_and_leaves_nothing(index, rigfit_home):
    with pytest.raises(RigfitError, match=r"(?s)failed:.*0\.21\.0"):
        ENGINE.install(EngineChoice("vllm", "vllm", version="0.21.0", env=index), NVIDIA, unreported)
    assert list((rigfit_home / "engines/vllm").iterdir()) == []


@pytest.mark.parametrize(
    ("hardware", "words"), [("8GiB RAM", "only for NVIDIA and AMD"), ("RX 7900 XTX", "only for CUDA")]
)
def test_a_machine_that_the_index_cannot_serve_is_told_what_to_do(hardware, words, monkeypatch):
    monkeypatch.setattr("os.environ", {})
    with pytest.raises(RigfitError, match=words):
        ENGINE.install(EngineChoice("vllm", "vllm"), describe(hardware), unreported)
