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


class CharacterModel(gf.nn.Module):
    def __init__(self, dropout: float) -> None:
        keys = gf.random.split(gf.random.key(0), 4)
        self.rnn = gf.nn.GRU(len(LETTERS), HIDDEN, num_layers=2, dropout=dropout, key=keys[0])
        self.head = gf.nn.Sequential(
            gf.nn.RMSNorm(HIDDEN),
            gf.nn.FFN(HIDDEN, 2 * HIDDEN, key=keys[1]),
            gf.nn.Linear(HIDDEN, len(LETTERS), key=keys[2]),
        )
        self.dropout_key = gf.tensor(keys[3])

    def __call__(self, x, state=None, key=None):
        x, state = self.rnn(x, state, key=key)
        return self.head(x), state

    def training_step(self) -> tuple[gf.Graph, gf.Tensor]:
        """The graph of one step, and the tensor in which it leaves the loss."""
        inputs, targets = training_data()
        optimizer = gf.optim.Rprop(self.parameters(), step_sizes=(1e-3, 0.05))

        def loss_of_batch():
            return gf.cross_entropy(self(inputs, key=self.dropout_key)[0], targets)

        with gf.CommandRecorder() as recorder:
            # The graph moves its own key on, so each replay draws a new mask.
            recorder.copy(gf.random.bits(self.dropout_key, 2), self.dropout_key)
            loss, grads = gf.value_and_grad(loss_of_batch, self.parameters())
            optimizer.step(grads)
            return recorder.capture(), loss

    def sample(self, start: str, length: int) -> str:
        letter, state, key = gf.zeros((1, len(LETTERS))), gf.zeros((2, HIDDEN)), gf.zeros(2, "u32")
        with gf.CommandRecorder() as recorder:
            logits, new_state = self(letter, state)
            recorder.copy(new_state, state)
            drawn, graph, text = gf.random.categorical(key, logits), recorder.capture(), start
        for index in range(length):
            letter.write(np.eye(len(LETTERS))[[LETTERS.index(text[index])]])
            key.write(gf.random.fold_in(gf.random.key(1), index))
            graph.replay()
            if index + 1 == len(text):
                text += LETTERS[drawn.item()]
        return text


def main() -> None:
    model, path = CharacterModel(dropout=0.05), sys.argv[1] if len(sys.argv) > 1 else "loss.png"
    (graph, loss), losses = model.training_step(), []
    for _ in track(range(STEPS), f"Training on {gf.default_device().info.name}"):
        graph.replay()
        losses.append(loss.item())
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
