"""All that a run needs to go on, in one file, so that it is there whole or not at all."""

import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gpuffn.errors import ArgumentError, FileError
from gpuffn.io.atomic import replacing
from gpuffn.training.losses import Losses
from gpuffn.training.trainer import Trainer

FILE, VERSION = "checkpoint.npz", 1
_HASHED = ("examples", "shapes or dtypes", "base weights")
_DAMAGE = (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile)


def save(folder: Path, identity: Mapping[str, Any], trainer: Trainer, losses: Losses) -> None:
    """`identity` has whatever must be the same for a run to go on from it."""
    state = trainer.optimizer.state_dict()
    arrays = {f"values.{index}": each.numpy() for index, each in enumerate(trainer.values)}
    arrays |= {f"state.{index}.{name}": each for index, own in state["state"].items() for name, each in own.items()}
    facts = {"version": VERSION, "identity": identity, "losses": losses, "held_out": list(losses.held_out.items())}
    arrays["facts"] = np.frombuffer(json.dumps(facts | {"param_groups": state["param_groups"]}).encode(), np.uint8)
    with replacing(folder / FILE) as partial, partial.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def read_facts(folder: Path, identity: Mapping[str, Any]) -> dict[str, Any] | None:
    """None where there is no checkpoint."""
    if not os.path.lexists(path := folder / FILE):
        return None
    try:
        with np.load(path) as stored:
            facts: dict[str, Any] = json.loads(stored["facts"].tobytes())
        version, theirs = facts["version"], facts["identity"]
    except _DAMAGE as error:
        raise FileError(f"{path} is damaged: {error}") from error
    if version != VERSION:
        raise FileError(f"{path} is of version {version}, which needs a later gpuffn")
    for name, value in identity.items():
        if theirs.get(name) != value:
            difference = f"other {name}" if name in _HASHED else f"{name} = {theirs.get(name)}, got {value}"
            raise ArgumentError(f"A run resumes only as it began, and {path} was trained with {difference}")
    return facts


def restore(folder: Path, facts: Mapping[str, Any], trainer: Trainer) -> Losses:
    try:
        with np.load(folder / FILE) as stored:
            state: dict[int, dict[str, Any]] = {}
            for _, index, name in (key.split(".") for key in stored if key.startswith("state.")):
                state.setdefault(int(index), {})[name] = stored[f"state.{index}.{name}"]
            for number, each in enumerate(trainer.values):
                each.write(stored[f"values.{number}"])
        trainer.optimizer.load_state_dict({"state": state, "param_groups": facts["param_groups"]})
        return Losses(facts["losses"], dict(facts["held_out"]))
    except _DAMAGE as error:
        raise FileError(f"{folder / FILE} is damaged: {error}") from error
