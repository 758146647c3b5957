"""Runs a rigfit command in this process, as a user would type it."""

import contextlib
import io
import json
from dataclasses import dataclass

import pytest

from rigfit.cli.app import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)


def rigfit(*words):
    """With --debug a bug is a traceback, so the command runs a second time that way if it meets one."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as ended:
        main([str(word) for word in words])
    if "did not expect this" in err.getvalue():
        main([*map(str, words), "--debug"])
    return Outcome(ended.value.code, out.getvalue(), err.getvalue())


def best_plan(*words):
    return rigfit("plan", *words, "--offline", "--json").json["plans"][0]


def write_config(folder, models, **settings):
    path = folder / "config.yaml"
    path.write_text(json.dumps({**settings, "models": models}, indent=1, default=str))
    return path


def messages(document, model=None):
    """The findings of a plan or a check, by code."""
    return {found["code"]: found["message"] for found in document["findings"] if model in (None, found["model"])}


def value_of(argv, *flags):
    return next((argv[position + 1] for position, word in enumerate(argv) if word in flags), None)


def pool(fit, name):
    return next(each for each in fit["pools"] if each["name"] == name)
