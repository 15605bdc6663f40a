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

FILE = "checkpoint.npz"
VERSION = 2
_HASHED = ("shapes or dtypes", "base weights")
# These decide the tokens. They may differ where the tokens do not, as when a file was converted to another format.
_SOURCES = {"examples": "other examples", "chat template": "another chat template"}
_DAMAGE = (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile)


def save(folder: Path, identity: Mapping[str, Any], trainer: Trainer, losses: Losses) -> None:
    """`identity` has whatever must be the same for a run to go on from it."""
    state = trainer.optimizer.state_dict()
    arrays = {f"values.{index}": each.numpy() for index, each in enumerate(trainer.values)}
    for index, entry in state["state"].items():
        arrays |= {f"state.{index}.{name}": each for name, each in entry.items()}
    facts = {
        "version": VERSION,
        "identity": identity,
        "losses": losses,
        "held_out": list(losses.held_out.items()),
        "param_groups": state["param_groups"],
    }
    arrays["facts"] = np.frombuffer(json.dumps(facts).encode(), np.uint8)
    with replacing(folder / FILE) as partial, partial.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def _migrated(identity: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1 has only a digest of the tokens, which it calls the examples."""
    migrated = dict(identity)
    migrated["tokens"] = migrated.pop("examples")
    return migrated


def _difference(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> str | None:
    """The first way in which a checkpoint's run differs from this one, in words."""
    for name, value in ours.items():
        if name == "tokens" or theirs.get(name) == value:
            continue
        if name in _HASHED:
            return f"other {name}"
        if name not in _SOURCES:
            return f"{name} = {theirs.get(name)}, got {value}"
        if name in theirs and theirs.get("tokens") != ours["tokens"]:
            return _SOURCES[name]
    return None


def read_facts(folder: Path, identity: Mapping[str, Any]) -> dict[str, Any] | None:
    """The checkpoint's facts, or None where there is no checkpoint. One of another run is refused."""
    path = folder / FILE
    if not os.path.lexists(path):
        return None
    try:
        with np.load(path) as stored:
            facts: dict[str, Any] = json.loads(stored["facts"].tobytes())
        version = facts["version"]
        theirs = _migrated(facts["identity"]) if version == 1 else dict(facts["identity"])
    except _DAMAGE as error:
        raise FileError(f"{path} is damaged: {error}") from error
    if version not in (1, VERSION):
        raise FileError(f"{path} is of version {version}, which needs a later gpuffn")
    if difference := _difference(theirs, identity):
        raise ArgumentError(f"A run resumes only as it began, and {path} was trained with {difference}")
    return facts | {"identity": theirs}


def change_of_tokens(folder: Path, facts: Mapping[str, Any], identity: Mapping[str, Any]) -> str | None:
    """A notice, if the run goes on with other tokens than it had."""
    if facts["identity"].get("tokens") == identity["tokens"]:
        return None
    if facts["version"] == 1:
        cause = "An earlier gpuffn wrote it and read some examples differently, or else the examples have changed."
    else:
        cause = "The examples are the same, so gpuffn, the tokenizer or a date in the template has changed."
    return f"{folder / FILE} was trained on other tokens. {cause} The run goes on with today's tokens."


def restore(folder: Path, facts: Mapping[str, Any], trainer: Trainer) -> Losses:
    try:
        with np.load(folder / FILE) as stored:
            state: dict[int, dict[str, Any]] = {}
            for key in stored:
                if key.startswith("state."):
                    _, index, name = key.split(".")
                    state.setdefault(int(index), {})[name] = stored[key]
            for number, each in enumerate(trainer.values):
                each.write(stored[f"values.{number}"])
        trainer.optimizer.load_state_dict({"state": state, "param_groups": facts["param_groups"]})
        return Losses(facts["losses"], dict(facts["held_out"]))
    except _DAMAGE as error:
        raise FileError(f"{folder / FILE} is damaged: {error}") from error
