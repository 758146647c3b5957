"""examples/duo.yaml with weightless models. Run as a module, it rewrites examples/duo-handbook."""

import os
import tempfile
from dataclasses import replace
from functools import reduce
from pathlib import Path

from rigfit.config import parse_config
from rigfit.handbook import Folder, compose, survey
from tests.support.checkpoints import QUANTIZATIONS, config_folder, dflash_gguf, qwen35moe_gguf
from tests.support.outside import ROOT

KEYS = {"RIGFIT_KEY": "key-for-clients", "FLEET_KEY": "key-for-hosts"}
HANDBOOK = ROOT / "examples" / "duo-handbook"


def weightless_models(folder):
    """By the name that the example gives each."""
    fp8, int4 = QUANTIZATIONS["fp8-block"], QUANTIZATIONS["w4a16"]
    return {
        "/models/Qwen3.6-35B-A3B-Q6_K_P.gguf": qwen35moe_gguf(folder / "experts.gguf", quant="Q6_K"),
        "/models/Qwen3.6-35B-A3B-DFlash.gguf": dflash_gguf(folder / "draft.gguf"),
        "inclusionAI/Ling-3.0-flash-int4": config_folder(
            folder / "ling", "ling-3.0-flash", total_size=77e9, quantization_config=int4
        ),
        "Qwen/Qwen3.6-35B-A3B-FP8": config_folder(
            folder / "moe", "qwen3.6-35b-a3b", total_size=37.5e9, quantization_config=fp8
        ),
        "Qwen/Qwen3.6-27B-FP8": config_folder(
            folder / "dense", "qwen3.6-27b", total_size=29e9, quantization_config=fp8
        ),
    }


def config_text(models):
    text = (ROOT / "examples" / "duo.yaml").read_text()
    for name, path in models.items():
        text = text.replace(name, str(path))
    return text


def handbook_pages(folder):
    models = weightless_models(folder)
    installation = survey(parse_config(config_text(models), "duo.yaml", KEYS), None, True, {})
    names = {str(path): name for name, path in models.items()}
    servings = tuple(replace(serving, plan=_renamed(serving.plan, names)) for serving in installation.servings)
    pages = compose(replace(installation, servings=servings), "duo.yaml")
    return {path: _renamed(text, names) for path, text in pages.items()}


def _renamed(value, names):
    """Before a command is broken into lines, so that the length of a scratch path moves no line break."""
    if isinstance(value, str):
        return reduce(lambda text, path: text.replace(path, names[path]), names, value)
    return replace(value, launch=replace(value.launch, argv=tuple(_renamed(word, names) for word in value.launch.argv)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["RIGFIT_HOME"] = scratch
        for change in Folder(HANDBOOK).write(handbook_pages(Path(scratch))):
            print(change.action, change.path)
