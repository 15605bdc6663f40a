"""How long a run is, what it shows first, and that what it learned is not lost."""

import contextlib
import errno
import json
import os
import re
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import gpuffn as gf
from gpuffn import progress
from gpuffn.cli import app
from gpuffn.training.settings import Settings
from gpuffn.training.trainer import Trainer
from gpuffn.training.turns import Turns
from tests.llm.test_released_files import RELEASE
from tests.support.tiny_models import TEMPLATE, edit_json

EXAMPLES = [{"text": text} for text in ("Snarfs eat moss.", "Blorps swim.", "Ola rules.")]
SMALL = {"layers": 1, "targets": ["v_proj"], "batch_size": 2, "lr": 3e-3, "progress": False}
FLAGS = ["--layers", 1, "--targets", "v_proj", "--batch-size", 2]


@pytest.fixture
def command(tiny, tmp_path, monkeypatch):
    """The arguments of `gpuffn finetune` in this process, where it must leave the signals alone."""
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)

    def arguments(rows, *flags):
        data = tmp_path / "data.json"
        data.write_text("\n".join(json.dumps(row) for row in rows))
        return [str(each) for each in ("finetune", tiny("llama")[0], data, "--out", tmp_path / "out", *FLAGS, *flags)]

    return arguments


def fill_the_disk(monkeypatch, folder):
    """From then on, no file in `folder` can be put in its place."""
    replace = Path.replace

    def failing(path, target):
        if path.parent == folder:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", failing)


def test_epochs_are_passes_over_the_examples_that_are_trained_on(model):
    assert len(gf.finetune(model, EXAMPLES * 2, epochs=1, holdout=0.2, **SMALL)) == 3
    assert Settings(epochs=0.1, batch_size=3).for_examples(30).steps == 1
    assert Settings(epochs=2.5, batch_size=4).for_examples(10).steps == 7
    for length, words in [({}, "neither"), ({"steps": 1, "epochs": 1}, "both"), ({"epochs": 0}, "above 0")]:
        with pytest.raises(gf.ArgumentError, match=f"epochs.*{words}"):
            gf.finetune(model, EXAMPLES, **length)


def test_a_dry_run_shows_an_example_and_what_is_learned_of_it(command, tmp_path):
    rows = [{"prompt": "Sky?\n+ | \x1b[2J\r", "completion": "Grün.\nYes"}]
    done = CliRunner().invoke(app, command(rows, "--epochs", 4, "--dry-run"))
    assert [line for line in done.stdout.split("\n") if line[1:4] == " | "] == [
        r"  | <|im_start|>user\n",
        r"  | Sky?\n",
        r"  | + | \x1b[2J\r<|im_end|>\n",
        r"  | <|im_start|>assistant\n",
        r"+ | Grün.\n",
        r"+ | Yes<|im_end|>",
    ]
    assert "2 steps are 4 passes" in done.stdout
    assert not (tmp_path / "out").exists()


def test_the_command_takes_a_chat_template(command):
    rows = [{"prompt": "U", "completion": "A"}]
    done = CliRunner().invoke(app, command(rows, "--steps", 1, "--dry-run", "--chat-template", "Mine" + TEMPLATE))
    assert "  | Mine<|im_start|>user" in done.stdout


def test_a_second_run_into_one_folder_is_refused(model, tiny, tmp_path, monkeypatch):
    other = gf.load(tiny("llama")[0])
    update = Trainer.update

    def start_another(trainer, step):
        monkeypatch.setattr(Trainer, "update", update)
        with pytest.raises(gf.StateError, match="Another run is training into"):
            gf.finetune(other, EXAMPLES, steps=1, out=tmp_path, overwrite=True, **SMALL)
        update(trainer, step)

    monkeypatch.setattr(Trainer, "update", start_another)
    gf.finetune(model, EXAMPLES, steps=1, out=tmp_path, **SMALL)
    assert len(gf.finetune(other, EXAMPLES, steps=2, out=tmp_path, resume=True, **SMALL)) == 2


def test_on_a_full_disk_the_run_goes_on_and_the_model_keeps_what_it_learned(model, tiny, tmp_path, monkeypatch):
    undisturbed = gf.load(tiny("llama")[0])
    gf.finetune(undisturbed, EXAMPLES, steps=3, **SMALL)
    fill_the_disk(monkeypatch, tmp_path / "out")
    with pytest.warns(UserWarning, match="The run goes on"), pytest.raises(gf.FileError, match="save_lora"):
        gf.finetune(model, EXAMPLES, steps=3, save_every=2, out=tmp_path / "out", **SMALL)
    for name, pair in undisturbed.plan.lora.pairs.items():
        assert pair.b.any()
        assert np.array_equal(model.plan.lora.pairs[name].b, pair.b)


def test_on_a_full_disk_the_command_saves_the_lora_elsewhere(command, tmp_path, monkeypatch):
    fill_the_disk(monkeypatch, tmp_path / "out")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    error = CliRunner().invoke(app, command(EXAMPLES, "--steps", 1)).exception
    assert isinstance(error, gf.FileError)
    elsewhere = re.search("No space left on device. The LoRA is in (.*) instead", str(error))
    assert gf.load(elsewhere[1]).plan.lora


def test_a_closed_pipe_does_not_end_the_run(command, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", -1)
    reading, writing = os.pipe()
    os.close(reading)
    # Closing the file would raise, as Python's exit does, if any text were still waiting in it.
    with os.fdopen(writing, "w", encoding="utf-8") as pipe, contextlib.redirect_stderr(pipe):
        app(command(EXAMPLES, "--steps", 2), standalone_mode=False)
    assert (tmp_path / "out" / "adapter_model.safetensors").exists()


def test_a_run_does_not_write_beside_a_gguf_model(model, tmp_path):
    shutil.copy(RELEASE / "base.gguf", tmp_path)
    with pytest.raises(gf.ArgumentError, match="holds a model"):
        gf.finetune(model, EXAMPLES, steps=1, out=tmp_path, overwrite=True)


def test_resuming_a_lora_with_no_checkpoint_names_the_cause(model, tmp_path):
    (tmp_path / "adapter_model.safetensors").touch()
    with pytest.raises(gf.ArgumentError, match=r"has no checkpoint\.npz to resume from") as caught:
        gf.finetune(model, EXAMPLES, steps=1, out=tmp_path, resume=True)
    assert "ask to resume" not in str(caught.value)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_checkpoint_tells_other_examples_from_other_tokens_of_the_same(folder, tmp_path, monkeypatch):
    def resume(rows, steps):
        return gf.finetune(gf.load(folder), rows, steps=steps, out=tmp_path / "out", resume=True, **SMALL)

    rows = [*EXAMPLES, {"prompt": "U", "completion": "A"}]
    resume(rows, 1)
    resume([*EXAMPLES, {"instruction": "U", "output": "A"}], 1)
    with pytest.raises(gf.ArgumentError, match="trained with other examples"):
        resume(EXAMPLES, 2)
    resume(rows, 1)

    monkeypatch.setattr(Turns, "ended", lambda turns, ids: ids)
    with pytest.warns(UserWarning, match="The examples are the same"):
        assert len(resume(rows, 2)) == 2
    edit_json(folder / "tokenizer_config.json", chat_template="!" + TEMPLATE)
    with pytest.raises(gf.ArgumentError, match="trained with another chat template"):
        resume(rows, 3)
