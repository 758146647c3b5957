import os
from pathlib import Path

import pytest

from rigfit.config import load_config
from tests.support.checkpoints import config_folder, dflash_gguf, llama_gguf, projector_gguf, tiny_gguf
from tests.support.commands import rigfit

OPTIONS = ("--no-hub-cache", "--hardware", "RTX 3060 + 8GiB RAM")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_config_names_each_model_once_and_passes_check(tmp_path):
    files = [
        tiny_gguf(tmp_path / "models/a/Tiny Model #1: é.gguf"),
        tiny_gguf(tmp_path / "models/b/Tiny Model #1: é.gguf"),
        tiny_gguf(tmp_path / "models/007.gguf"),
        llama_gguf(tmp_path / "models/split.gguf", shards=3),
    ]
    projector_gguf(tmp_path / "models/a/mmproj.gguf")
    assert rigfit("init", "models", *OPTIONS).status == 0
    entries = load_config(tmp_path / "config.yaml").models
    assert sorted(entry.wish.candidates[0] for entry in entries.values()) == sorted(map(str, files))
    assert {"007", "split"} <= set(entries)
    checked = rigfit("check", "--offline", "--json")
    assert (checked.status, {entry["fit"]["verdict"] for entry in checked.json["models"].values()}) == (0, {"fits"})


def test_what_cannot_be_served_becomes_a_comment_with_the_reason(tmp_path):
    tiny_gguf(tmp_path / "good.gguf")
    llama_gguf(tmp_path / "huge.gguf", layers=400)
    dflash_gguf(tmp_path / "draft.gguf")
    config_folder(tmp_path / "empty", "tiny")
    (tmp_path / "cut.gguf").write_bytes(b"GGUF")
    report = rigfit("init", ".", *OPTIONS, "--json").json
    assert list(report["models"]) == list(load_config(tmp_path / "config.yaml").models) == ["good"]
    assert "only drafts" in report["left_out"][str(tmp_path / "draft.gguf")]
    assert all(f"# {name}:" in report["text"] for name in ("huge", "draft", "cut"))


@pytest.mark.parametrize("name", ["${price}.gguf", os.fsdecode(b"caf\xe9.gguf"), "line\u2028break.gguf"])
def test_a_name_that_a_config_cannot_hold_does_not_spoil_the_file(tmp_path, name):
    tiny_gguf(tmp_path / "good.gguf")
    tiny_gguf(tmp_path / name)
    assert rigfit("init", ".", *OPTIONS).status == 0
    entries = load_config(tmp_path / "config.yaml").models
    assert "good" in entries
    assert all(Path(entry.wish.candidates[0]).exists() for entry in entries.values())


def test_with_no_models_the_config_still_works(tmp_path):
    assert "small one" in rigfit("init", *OPTIONS).out
    assert len(load_config(tmp_path / "config.yaml").models) == 1


def test_an_existing_file_is_never_overwritten(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    outcome = rigfit("init", *OPTIONS)
    assert (outcome.status, (tmp_path / "config.yaml").read_text()) == (1, "mine")
    assert "models:" in rigfit("init", "--output", "-", *OPTIONS).out


def test_a_folder_that_does_not_exist_is_refused(tmp_path):
    assert rigfit("init", "nowhere").status == 2
    assert not list(tmp_path.iterdir())
