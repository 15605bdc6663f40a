import json
import re

import numpy as np
import pytest
import torch

from demos import digits, train_characters
from tests.support import ROOT, llama_cpp, run_cli, run_python
from tests.support.gradients import assert_gradients
from tests.support.torch_layers import FFN, copy_weights


@pytest.mark.parametrize(
    ("name", "words"),
    [("batched_recording", "24 ops in one submit"), ("custom_kernel", "NumPy:"), ("savings_plot", "64.0%")],
)
def test_demo(name, words, tmp_path):
    done = run_python(f"demos/{name}.py", tmp_path / "plot.png")
    assert done.returncode == 0, done.stderr
    assert words in done.stdout


def test_the_first_losses_follow_pytorchs():
    model, (inputs, targets) = train_characters.CharacterModel(dropout=0), train_characters.training_data()
    letters, size = inputs.shape[-1], train_characters.HIDDEN
    layers = [
        torch.nn.GRU(letters, size, 2),
        torch.nn.RMSNorm(size, 2**-23),
        FFN(size, 2 * size),
        torch.nn.Linear(size, letters),
    ]
    rnn, *head = map(copy_weights, [model.rnn, *model.head], layers)
    optimizer = torch.optim.Rprop([each for layer in layers for each in layer.parameters()], step_sizes=(1e-3, 0.05))
    graph, loss = model.training_step()
    for _ in range(10):
        logits = torch.nn.Sequential(*head)(rnn(torch.tensor(inputs).double())[0])
        expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(targets).ravel())
        optimizer.zero_grad()
        expected.backward()
        optimizer.step()
        graph.replay()
        assert loss.numpy().item() == pytest.approx(expected.item(), rel=0.01)


def test_each_replay_draws_a_new_mask():
    model = train_characters.CharacterModel(dropout=0.5)
    (graph, loss), start, losses = model.training_step(), model.state_dict(), set()
    for _ in range(3):
        graph.replay()
        losses.add(loss.numpy().item())
        model.load_state_dict(start)
    assert len(losses) == 3


@pytest.mark.large
def test_the_training_demo_learns(tmp_path):
    done = run_python("demos/train_characters.py", tmp_path / "loss.png")
    assert done.returncode == 0, done.stderr
    first, last = np.array(re.search(r"Loss: (\S+) at first, (\S+) after", done.stdout).groups(), float)
    assert last < first / 5
    assert "Sample: the keeper " in done.stdout
    assert (tmp_path / "loss.png").exists()


@pytest.mark.large
@pytest.mark.slowest
def test_the_facts_are_learned_and_told(tmp_path):
    done = run_python("demos/teach_facts.py", path := llama_cpp.smollm2_gguf(), tmp_path, timeout=900)
    assert done.stdout.endswith("After: Its capital is Quillby.\n"), done.stdout + done.stderr
    for row in map(json.loads, (ROOT / "demos" / "facts.jsonl").read_text().splitlines()[1:]):
        assert run_cli("run", path, row["prompt"], "--lora", tmp_path, input="").stdout.strip() == row["completion"]


def test_the_digits_demos_activation_has_the_right_gradient(rng):
    assert_gradients(digits.squareplus, lambda x: (x + (x * x + 1).sqrt()) / 2, 3 * rng.normal(size=(5, 27)))


@pytest.mark.large
def test_the_digits_are_learned():
    done = run_python("demos/digits.py")
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"Accuracy: (\S+)%", done.stdout)[1]) >= 97
