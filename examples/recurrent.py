"""A GRU on sequences of unequal length. Each holds random numbers, two of them marked, and the task is their sum.

The sequences are padded to one length, and `lengths` tells the layer where each of them ends.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import models
import optim


def simulate(rng, n, longest):
    """Sequences of (number, mark), their lengths, and the sums of their marked numbers."""
    lengths = rng.integers(4, longest + 1, n)
    X = np.zeros((n, longest, 2), np.float32)
    for sequence, length in zip(X, lengths):
        sequence[:length, 0] = rng.uniform(-1, 1, length)
        sequence[rng.choice(length, 2, replace=False), 1] = 1
    return X, lengths, X.prod(axis=2).sum(axis=1)


class Adder(models.Module):
    def __init__(self):
        self.memory = models.GRU(2, 32, seed=0)
        self.head = models.Linear(32, 1, seed=1)

    def forward(self, X, lengths):
        _, last = self.memory(X, lengths=lengths)  # each sequence's state at its own end
        return self.head(last)[:, 0]


def loss(adder, X, lengths, sums):
    return optim.losses.squared(adder(X, lengths), sums)


def main(out=Path("out"), longest=40, rows=4000, epochs=10):
    rng = np.random.default_rng(0)
    training, (X, lengths, sums) = simulate(rng, rows, longest), simulate(rng, 500, longest)
    result = optim.minimize(
        optim.FiniteSum(loss, *training),
        Adder(),
        optim.Adam(optim.schedules.cosine(1e-2, epochs * rows // 32)),
        epochs=epochs,
        batch_size=32,
        validation=optim.FiniteSum(loss, X, lengths, sums),
        seed=0,
    )
    guesses = result.x.predict(X, lengths)
    error = np.sqrt(np.mean((guesses - sums) ** 2))
    print(f"error on new sequences: {error:.3f}, against {sums.std():.3f} for a constant")

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    result.plot(left)
    figure.colorbar(right.scatter(sums, guesses, c=lengths, s=8), label="length")
    right.set(xlabel="the sum", ylabel="the network's answer", title="New sequences")
    out.mkdir(exist_ok=True)
    figure.savefig(out / "recurrent.png")
    return {"error": error, "baseline": sums.std()}


if __name__ == "__main__":
    main()
