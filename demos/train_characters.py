"""Train a character-level model on the GPU: GRU layers, RMSNorm and a fused FFN, drawn by Threefry and moved by Rprop.

A training step is one replayed graph. Usage: train_characters.py [PLOT_FILE]
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from rich.progress import track

import gpuffn as gf

TEXT = (
    "the keeper of the light climbs the stair at dusk. she trims the wick, she wipes the glass, and she counts the "
    "boats that come home. when the fog rolls in she rings the bell, and the gulls ring back. when the sky is clear "
    "she writes the names of the stars in a small green book. at dawn she puts out the lamp and goes down to sleep. "
)
LETTERS = sorted(set(TEXT))
HIDDEN, SEQUENCES, LENGTH, STEPS = 32, 16, 32, 100


def training_data() -> tuple[np.ndarray, np.ndarray]:
    """Overlapping stretches of the text: one-hot inputs [T, B, letters], and the next letters [T, B]."""
    codes = np.array([LETTERS.index(letter) for letter in TEXT])
    at = np.arange(LENGTH + 1)[:, None] + np.arange(SEQUENCES) * len(TEXT) // SEQUENCES
    stretches = codes[at % len(TEXT)]
    return np.eye(len(LETTERS), dtype=np.float32)[stretches[:-1]], stretches[1:]


class CharacterModel:
    def __init__(self, dropout: float) -> None:
        keys = gf.random.split(gf.random.key(0), 4)
        self.rnn = gf.nn.GRU(len(LETTERS), HIDDEN, num_layers=2, dropout=dropout, key=keys[0])
        self.head = [
            gf.nn.RMSNorm(HIDDEN),
            gf.nn.FFN(HIDDEN, 2 * HIDDEN, key=keys[1]),
            gf.nn.Linear(HIDDEN, len(LETTERS), key=keys[2]),
        ]
        self.layers = [self.rnn, *self.head]
        self.dropout_key = gf.tensor(keys[3])

    def logits(self, recorder, x, state=None, key=None):
        x, state = self.rnn(x, state, key=key, recorder=recorder)
        for layer in self.head:
            x = layer(x, recorder=recorder)
        return x, state

    def training_step(self) -> tuple[gf.Graph, gf.Tensor]:
        """The graph of one step, and the tensor in which it leaves the loss."""
        inputs, targets = training_data()
        optimizer = gf.optim.Rprop(
            [each for layer in self.layers for each in layer.parameters()], step_sizes=(1e-3, 0.05)
        )
        recorder = gf.CommandRecorder()
        # The graph moves its own key on, so each replay draws a new mask.
        recorder.copy(gf.random.bits(self.dropout_key, 2, recorder=recorder), self.dropout_key)
        loss, grad = gf.record_cross_entropy(recorder, self.logits(recorder, inputs, key=self.dropout_key)[0], targets)
        for layer in reversed(self.layers):
            grad = layer.backward(grad, recorder=recorder)
        optimizer.step([each for layer in self.layers for each in layer.grads.values()], recorder=recorder)
        return recorder.capture(), loss

    def sample(self, start: str, length: int) -> str:
        letter, state, key = gf.zeros((1, len(LETTERS))), gf.zeros((2, HIDDEN)), gf.zeros(2, "u32")
        recorder = gf.CommandRecorder()
        logits, new_state = self.logits(recorder, letter, state)
        recorder.copy(new_state, state)
        drawn, graph, text = gf.random.categorical(key, logits, recorder=recorder), recorder.capture(), start
        for index in range(length):
            letter.write(np.eye(len(LETTERS))[[LETTERS.index(text[index])]])
            key.write(gf.random.fold_in(gf.random.key(1), index))
            graph.replay()
            if index + 1 == len(text):
                text += LETTERS[drawn.numpy().item()]
        return text


def main() -> None:
    model, path = CharacterModel(dropout=0.05), sys.argv[1] if len(sys.argv) > 1 else "loss.png"
    (graph, loss), losses = model.training_step(), []
    for _ in track(range(STEPS), f"Training on {gf.default_device().info.name}"):
        graph.replay()
        losses.append(loss.numpy().item())
    print(f"Loss: {losses[0]:.3f} at first, {losses[-1]:.3f} after {STEPS} steps")
    print("Sample:", model.sample("the keeper ", 120))

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(losses)
    axes.set(
        xlabel="Step", ylabel="Cross-entropy, nats a letter", yscale="log", title="A character model trained by Rprop"
    )
    figure.savefig(path, dpi=110)
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()
