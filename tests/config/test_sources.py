import pickle
import subprocess
import sys

import pytest

from rigfit.config import load_config, read_hardware
from rigfit.errors import ConfigError, UsageError
from rigfit.memory import GIB

SAMPLE = "models:\n  café:\n    cmd: |\n      x ${PORT} \\\n      -m 'é è'\n"


def folder(path, **files):
    for name, text in files.items():
        (path / name.replace("_", ".")).write_text(text)
    return path


def test_the_file_comes_first_then_the_folders_files_by_name(tmp_path):
    (tmp_path / "d" / "deeper.yaml").mkdir(parents=True)
    folder(tmp_path, main_yaml="macros: {m: M}\napiKeys: [one]\nstartPort: 70\nhooks:")
    folder(
        tmp_path / "d",
        b_yaml="apiKeys: [three]\nstartPort: 70\nmodels: {b: {cmd: 'x ${PORT} ${m}', oops: 1}}",
        a_yml="apiKeys: [two]\nhooks: {on_startup: {preload: [b]}}\nmodels: {a: {cmd: 'x ${PORT}'}}",
        c_yaml="",
        notes_txt="[",
    )
    config = load_config(tmp_path / "main.yaml", tmp_path / "d")
    assert (config.api_keys, config.preload) == (("one", "two", "three"), ("b",))
    assert (config.models["b"].argv[-1], config.models["b"].port) == ("M", 71)
    assert [(finding.file, finding.line) for finding in config.findings] == [(str(tmp_path / "d" / "b.yaml"), 3)]
    assert len(config.files) == 4


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ("startPort: 1", "startPort: 2", "startPort has two values, here and at"),
        ("apiKeys: [a]", "apiKeys: a", "two values"),
        ("models: {a: {ttl: 1}}", "models: {a: {name: n}}", "models.a is defined twice"),
        ("matrix: {sets: {a: a}}", "matrix: {sets: {b: b}}", "matrix.sets is defined twice"),
        ("x: &x 1", "y: *x", "same file"),
    ],
)
def test_no_file_overrides_another(tmp_path, first, second, words):
    with pytest.raises(ConfigError) as raised:
        load_config(None, folder(tmp_path, a_yaml=first, b_yaml=second))
    assert raised.value.file == str(tmp_path / "b.yaml")
    assert words in str(raised.value)


def test_a_source_must_exist_and_be_named_once(tmp_path):
    for file, directory, words in [
        (None, None, "no config"),
        (None, tmp_path, "holds no"),
        (None, tmp_path / "absent", "cannot read the folder"),
        (tmp_path / "absent.yaml", None, "cannot read the file"),
    ]:
        with pytest.raises(ConfigError, match=words):
            load_config(file, directory)
    with pytest.raises(ConfigError, match="also in the config folder"):
        load_config(tmp_path / "a.yaml", folder(tmp_path, a_yaml=""))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "clean.yaml").write_bytes(SAMPLE.encode())
    (tmp_path / "my cónfig.yaml").write_bytes(SAMPLE.replace("\n", "\r\n").encode(encoding))
    config = load_config(tmp_path / "my cónfig.yaml")
    assert config == load_config(tmp_path / "clean.yaml")
    assert config.models["café"].argv == ("x", "${PORT}", "-m", "é è")


def test_a_config_crosses_to_another_process_without_the_yaml_reader(tmp_path):
    config = load_config(folder(tmp_path, a_yaml=SAMPLE + "    metadata: {a: [1]}\n") / "a.yaml")
    script = "import pickle, sys; pickle.load(sys.stdin.buffer); sys.exit('yaml' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps(config), check=True)


def test_hardware_is_a_phrase_or_a_mapping_inline_or_in_a_file(tmp_path):
    mapping = "ram: {total: 64 GiB}\r\ngpus: [{name: RTX 3090}]\r\n"
    (tmp_path / "utf16.yaml").write_bytes(mapping.encode("utf-16"))
    (tmp_path / "rig").write_text("hardware: RTX 3090 + 64GB RAM")
    inline = '{\n\t"ram": {"total": "64GiB"},\n\t"gpus": [{"name": "RTX 3090"}]\n}'
    machine = read_hardware("RTX 3090 + 64GiB RAM")
    assert (machine.ram.total_bytes, len(machine.gpus)) == (64 * GIB, 1)
    for argument in (mapping, inline, str(tmp_path / "utf16.yaml"), str(tmp_path / "rig")):
        assert read_hardware(argument) == machine


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("ram:\n\ttotal: 1GiB", 2, "tab"),
        ("ram: 8GiB\nos: “Linux”", 2, "curly"),
        ("ram: 8GiB\ngpus:\n- name: RTX 3090\n- name: RTX 3090\n  used: lots", 5, "lots"),
        ("ram: 8GiB\ngpu: []", 2, "gpus"),
        ("", 1, "empty"),
    ],
)
def test_a_mistake_in_a_hardware_file_gets_its_line(tmp_path, text, line, words):
    with pytest.raises(ConfigError) as raised:
        read_hardware(str(folder(tmp_path, rig_yaml=text) / "rig.yaml"))
    assert raised.value.line == line
    assert words in str(raised.value)


def test_a_missing_hardware_file_is_not_taken_for_a_phrase(tmp_path):
    with pytest.raises(UsageError, match="cannot read the file"):
        read_hardware(str(tmp_path / "rig.yaml"))
