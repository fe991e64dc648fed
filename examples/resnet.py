"""A residual network, from images to a saved model. It reads a folder in MNIST's format, or scikit-learn's digits."""

import gzip
import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import minigrad as mg
import models
import optim


def load(folder):
    """Training images and labels, then those of the test. Images are (rows, side, side, 1), from 0 to 1."""
    if folder is None:
        digits, order = load_digits(), np.random.default_rng(0).permutation(1797)
        X, y = np.float32(digits.images[order, ..., None] / 16), digits.target[order]
        return X[400:], y[400:], X[:400], y[:400]
    read = lambda name, start: np.frombuffer(gzip.decompress(Path(folder, name).read_bytes()), np.uint8)[start:]
    images = lambda part: read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28, 1) / np.float32(255)
    labels = lambda part: read(f"{part}-labels-idx1-ubyte.gz", 8)
    return images("train"), labels("train"), images("t10k"), labels("t10k")


def conv(n_in, n_out, size=3, stride=1):
    return models.Sequential(models.Conv(n_in, n_out, (size, size), stride, 1, bias=False), models.BatchNorm(n_out))


class ResNet(models.Module):
    def __init__(self, side, width):
        self.stem = models.Sequential(conv(1, width // 2, 4, 2), mg.relu, conv(width // 2, width, 3, 2), mg.relu)
        self.block = models.Sequential(conv(width, width), mg.relu, conv(width, width))
        self.head = models.Sequential(models.Flatten(), models.Linear((side // 4) ** 2 * width, 10))

    def forward(self, x):
        x = self.stem(x)
        return self.head(mg.relu(x + self.block(x)))


def loss(network, images, labels):
    """Augmentation is part of the compiled step: each image loses a small square at a random place."""
    rows, side = images.shape[:2]
    is_near = abs(np.arange(side) - mg.random.integers(side, (2, rows, 1))) < side / 8
    images = mg.where(is_near[0, :, :, None, None] & is_near[1, :, None, :, None], 0, images)
    return optim.losses.cross_entropy(network(images), labels, smoothing=0.1)


def main(folder=None, out=Path("out"), width=48, steps=3000):
    X, y, X_test, y_test = load(folder)
    held = min(len(X) // 8, 2000)
    mg.random.seed(0)
    falling = lambda lr: optim.schedules.warmup(optim.schedules.linear(lr, steps), 20)
    result = optim.minimize(
        optim.FiniteSum(loss, X[held:], y[held:]),
        ResNet(X.shape[1], width),
        optim.Groups({"head.*": optim.Adam(falling(2e-3)), "*": optim.Muon(falling(0.02), momentum=0.9)}),
        steps=steps,
        batch_size=128,
        sampling="shuffle",
        validation=lambda network: np.mean(network.predict(X[:held]).argmax(axis=1) != y[:held]),
        patience=4,
    )
    out.mkdir(exist_ok=True)
    result.plot().figure.savefig(out / "resnet.png")
    mg.save(out / "resnet.npz", result.x)

    network = mg.load(out / "resnet.npz", like=ResNet(X.shape[1], width))
    accuracy = np.mean(network.predict(X_test).argmax(axis=1) == y_test)
    print(
        f"{network.summary(X[:1])}\naccuracy: {accuracy:.1%} on {len(X_test):,} test images, after {result.steps} steps"
    )
    return {"accuracy": accuracy}


if __name__ == "__main__":
    main(*sys.argv[1:])
