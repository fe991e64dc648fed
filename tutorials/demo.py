"""Train a 64-64-10 network on handwritten digits, on compiled kernels: `python -m tutorials.demo`."""

from pathlib import Path

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import minigrad as mg
import models
import optim


def loss(model: models.Module, X: mg.Tensor, y: mg.Tensor) -> mg.Tensor:
    return optim.losses.cross_entropy(model(X), y).mean()


def main() -> None:
    X, y = load_digits(return_X_y=True)
    X = (X / 16).astype("float32")  # pixels count from 0 to 16
    X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.25, stratify=y, random_state=0)

    print(f"Training a 64-64-10 network on {len(X_train):,} digits. The first run compiles its kernels.", flush=True)
    result = optim.minimize(
        optim.FiniteSum(loss, X_train, y_train),
        models.MLP([64, 64, 10], seed=0),
        optim.Adam(3e-3),
        epochs=60,
        validation=optim.FiniteSum(loss, X_test, y_test),  # only drawn: it has no say in the training
        jit=True,
    )
    accuracy = (result.x.predict(X_test).argmax(axis=1) == y_test).mean()
    print(f"accuracy: {accuracy:.1%} on {len(X_test)} held-out digits")
    print(f"backend:  {result.backend}")

    out = Path("out")
    out.mkdir(exist_ok=True)
    graph = mg.draw(loss, result.x, X_train[:32], y_train[:32])
    graph.write(out / "graph.svg")
    graph.write(out / "graph.png")
    ax = result.plot()
    ax.set(title="A 64-64-10 network on digits", ylabel="cross-entropy")
    ax.figure.savefig(out / "loss.png", dpi=120)
    print(f"graph:    {out / 'graph.svg'}, {out / 'graph.png'}")
    print(f"loss:     {out / 'loss.png'}")


if __name__ == "__main__":
    main()
