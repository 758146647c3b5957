"""From what the operator wrote to a Checkpoint."""

from pathlib import Path

from rigfit.checkpoints.checkpoint import Checkpoint
from rigfit.checkpoints.failures import MissingModel
from rigfit.checkpoints.folder import LocalFolder
from rigfit.checkpoints.gguf_checkpoint import read_gguf_checkpoint
from rigfit.checkpoints.gguf_names import choose_model, choose_projector
from rigfit.checkpoints.safetensors_checkpoint import read_safetensors_checkpoint


def read_checkpoint(reference: str, *, offline: bool = False) -> Checkpoint:
    path = Path(reference).expanduser().absolute()
    if not path.exists():
        raise MissingModel(f"{path} does not exist.", "Check the path.")
    if (path / "config.json").is_file():
        return read_safetensors_checkpoint(reference, LocalFolder(path))
    folder = LocalFolder(path if path.is_dir() else path.parent)
    name = choose_model(folder, None) if path.is_dir() else path.name
    return read_gguf_checkpoint(reference, folder, name, choose_projector(folder, name, one_family=False))
