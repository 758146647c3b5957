import os
import signal
import subprocess
import sys

import pytest

from rigfit.store.ledger import ProcessId
from tests.support import standin
from tests.support.gateway import config_text
from tests.support.real_engine import path_with_llama_server
from tests.support.real_models import small_gguf

RUN = [sys.executable, "-m", "rigfit", "run"]


def test_a_real_model_answers_with_the_engine_that_is_on_path():
    env = os.environ | {"PATH": path_with_llama_server(), "LLAMA_ARG_N_PREDICT": "12"}
    words = [*RUN, small_gguf(), "--prompt", "What is the capital of France?", "--temperature", "0"]
    done = subprocess.run(words, env=env, capture_output=True, text=True, check=True)
    assert "Paris" in done.stdout
    assert "fits" in done.stderr


@pytest.fixture
def with_standin(tmp_path):
    config = {"models": {"m": {"cmd": standin.command("--name", "word", "--journal", tmp_path / "journal")}}}
    (tmp_path / "config.yaml").write_text(config_text(config))
    return [*RUN, "m", "--config", tmp_path / "config.yaml"]


def test_each_line_of_input_gets_an_answer_until_goodbye(with_standin):
    done = subprocess.run(with_standin, input="one\n\ntwo\n/bye\nthree\n", capture_output=True, text=True, check=True)
    assert done.stdout == "word word word \n" * 2


def as_in_a_terminal():
    """A shell's background job inherits an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_no_engine_and_no_traceback(with_standin, tmp_path, number):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(with_standin, text=True, preexec_fn=as_in_a_terminal, **pipes) as chat:
        print("hello", file=chat.stdin, flush=True)
        assert chat.stdout.readline(), chat.stderr.read()
        chat.send_signal(number)
        assert chat.wait(60) != 0
        assert "Traceback" not in chat.stderr.read()
    assert ProcessId.of(standin.journal(tmp_path / "journal")[0]["pid"]) is None
