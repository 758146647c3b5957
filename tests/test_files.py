import errno
import os
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rigfit.errors import ConfigError, RigfitError
from rigfit.files import data_dir, read_written_text, replacing, require_space, state_dir, write_atomically


@pytest.fixture(scope="module")
def scratch_file(tmp_path_factory):
    return tmp_path_factory.mktemp("files") / "file"


def test_rigfit_home_moves_all_state(rigfit_home, monkeypatch, tmp_path):
    assert state_dir() == data_dir() == rigfit_home
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RIGFIT_HOME", "~/rig")
    assert state_dir() == tmp_path / "rig"


@given(
    lines=st.lists(st.text("aé 模😀", max_size=5), max_size=3),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_text_reads_the_same_in_any_encoding_and_line_ending(scratch_file, lines, encoding, ending):
    scratch_file.write_bytes(ending.join(["key:", *lines]).encode(encoding))
    assert read_written_text(scratch_file) == "\n".join(["key:", *lines])


@given(data=st.binary(max_size=12))
def test_any_bytes_are_text_or_are_refused_with_a_remedy(scratch_file, data):
    scratch_file.write_bytes(data)
    try:
        assert "\r" not in read_written_text(scratch_file)
    except ConfigError as failure:
        assert "UTF-8" in failure.remedy


def test_a_file_that_cannot_be_read_is_named_with_the_cause(tmp_path):
    (tmp_path / "latin").write_bytes(b"\xef\xbb\xbfa\ncaf\xe9\n")
    with pytest.raises(ConfigError, match="latin:2: byte 0xe9"):
        read_written_text(tmp_path / "latin")
    with pytest.raises(ConfigError, match="limit of 4 B"):
        read_written_text(tmp_path / "latin", limit_bytes=4)
    with pytest.raises(ConfigError, match="absent: cannot read"):
        read_written_text(tmp_path / "absent")


def test_a_replaced_file_keeps_its_mode_and_its_link(tmp_path):
    target, link = tmp_path / "new" / "file", tmp_path / "link"
    write_atomically(target, "old", mode=0o600)
    link.symlink_to(target)
    write_atomically(link, b"new")
    assert (link.is_symlink(), target.read_text(), stat.S_IMODE(target.stat().st_mode)) == (True, "new", 0o600)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_file_that_root_replaces_keeps_its_owner(tmp_path):
    write_atomically(tmp_path / "file", "old")
    os.chown(tmp_path / "file", 1234, 5678)
    write_atomically(tmp_path / "file", "new")
    assert ((tmp_path / "file").stat().st_uid, (tmp_path / "file").stat().st_gid) == (1234, 5678)


@pytest.mark.parametrize(
    ("failure", "raised", "words"),
    [
        (KeyboardInterrupt("stop"), KeyboardInterrupt, "stop"),
        (OSError(errno.ENOSPC, "No space"), RigfitError, "disk is full"),
        (OSError(errno.EACCES, "Permission denied"), RigfitError, "Permission denied"),
    ],
)
def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, failure, raised, words):
    write_atomically(tmp_path / "file", "old")
    with pytest.raises(raised, match=words), replacing(tmp_path / "file") as draft:
        draft.write_text("half")
        raise failure
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_work_that_would_fill_the_disk_is_refused_before_it_starts(tmp_path):
    require_space(tmp_path / "not" / "yet", 1, "a byte")
    with pytest.raises(RigfitError, match=r"(?s)the download needs .* free.*HF_HOME"):
        require_space(tmp_path, 2**60, "the download", "HF_HOME")
