"""Train a small convolutional network on scikit-learn's handwritten digits, with an activation written in WGSL.

A training step is one replayed graph.
"""

import numpy as np
from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import gpuffn as gf

BATCH = 64
EPOCHS = 4
LEARNING_RATE = 0.01

# Squareplus is (x + √(x² + 1)) / 2, a smooth ReLU with no exponential. Its slope is y / √(x² + 1).
FORWARD = gf.Kernel(
    """
    @compute @workgroup_size(64)
    fn main(@builtin(global_invocation_id) id: vec3u) {
        let i = id.x;
        if i < params.count {
            y[i] = (x[i] + sqrt(x[i] * x[i] + 1.0)) / 2.0;
        }
    }
    """,
    name="squareplus",
    bindings={"x": gf.Read(), "y": gf.Write()},
    params={"count": "u32"},
)
BACKWARD = gf.Kernel(
    """
    @compute @workgroup_size(64)
    fn main(@builtin(global_invocation_id) id: vec3u) {
        let i = id.x;
        if i < params.count {
            grad_x[i] = grad_y[i] * y[i] * inverseSqrt(x[i] * x[i] + 1.0);
        }
    }
    """,
    name="squareplus_backward",
    bindings={"x": gf.Read(), "y": gf.Read(), "grad_y": gf.Read(), "grad_x": gf.Write()},
    params={"count": "u32"},
)


@gf.custom_function
def squareplus(x):
    y = gf.zeros(x.shape)
    FORWARD.run((x.size + 63) // 64, x=x, y=y, count=x.size)
    return y


@squareplus.vjp
def _(inputs, grad, output):
    (x,) = inputs
    grad_x = gf.zeros(x.shape)
    BACKWARD.run((x.size + 63) // 64, x=x, y=output, grad_y=grad, grad_x=grad_x, count=x.size)
    return grad_x


def network() -> gf.nn.Sequential:
    keys = gf.random.split(gf.random.key(0), 3)
    return gf.nn.Sequential(
        gf.nn.Conv2d(1, 16, 3, padding="same", bias=False, key=keys[0]),
        gf.nn.BatchNorm2d(16),
        squareplus,
        gf.nn.MaxPool2d(2),
        gf.nn.Conv2d(16, 32, 3, padding="same", bias=False, key=keys[1]),
        gf.nn.BatchNorm2d(32),
        gf.relu,
        lambda x: x.reshape(len(x), -1),
        gf.nn.Linear(32 * 4 * 4, 10, key=keys[2]),
    )


def train(model: gf.nn.Sequential, images: np.ndarray, labels: np.ndarray) -> None:
    optimizer = gf.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    batch = gf.zeros((BATCH, *images.shape[1:]))
    targets = gf.zeros(BATCH, "i32")
    with gf.CommandRecorder() as recorder:
        loss, grads = gf.value_and_grad(lambda: gf.cross_entropy(model(batch), targets), model.parameters())
        optimizer.step(grads)
        step = recorder.capture()

    rng = np.random.default_rng(0)
    steps = len(images) // BATCH
    for epoch in track(range(EPOCHS), f"Training on {gf.default_device().info.name}"):
        optimizer.lr = LEARNING_RATE * (1 - epoch / EPOCHS)
        for chosen in rng.choice(len(images), (steps, BATCH), replace=False):
            batch.write(images[chosen])
            targets.write(labels[chosen])
            step.replay()
        print(f"Epoch {epoch + 1}: loss {loss.item():.3f}")


def main() -> None:
    digits = load_digits()
    images = digits.images[:, None] / 16
    seen, held_out, seen_labels, held_out_labels = train_test_split(images, digits.target, random_state=0)
    model = network()
    train(model, seen, seen_labels)
    guesses = model.eval()(held_out).argmax(1).numpy()
    print(f"Accuracy: {np.mean(guesses == held_out_labels):.1%} of {len(held_out)} held-out digits")


if __name__ == "__main__":
    main()
