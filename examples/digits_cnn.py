"""A convolutional network with batch norm and dropout, which classifies scikit-learn's 8 × 8 handwritten digits."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import minigrad as mg
import models
import optim


def make_network(width):
    return models.Sequential(
        models.Conv(1, width, (3, 3), padding="same", bias=False, seed=0),
        models.BatchNorm(width),
        mg.relu,
        models.Conv(width, 2 * width, (3, 3), padding="same", bias=False, seed=1),
        models.BatchNorm(2 * width),
        mg.relu,
        models.MaxPool((2, 2)),
        models.Flatten(),
        models.Dropout(0.3),
        models.Linear(4 * 4 * 2 * width, 10, seed=2),
    )


def loss(network, images, labels):
    return optim.losses.cross_entropy(network(images), labels)


def main(out=Path("out"), width=16, epochs=30):
    digits = load_digits()
    images = (digits.images[..., None] / 16).astype(np.float32)  # (rows, 8, 8, 1): channels come last
    X, X_test, y, y_test = train_test_split(images, digits.target, stratify=digits.target, random_state=0)

    result = optim.minimize(
        optim.FiniteSum(loss, X, y),
        make_network(width),
        optim.Adam(optim.schedules.cosine(3e-3, epochs * len(X) // 32)),
        epochs=epochs,
        batch_size=32,
        validation=optim.FiniteSum(loss, X_test, y_test),  # only drawn: it has no say in the training
        seed=0,
    )
    logits = result.x.predict(X_test)  # without dropout, and with the running statistics
    guesses = logits.argmax(axis=1)
    accuracy = np.mean(guesses == y_test)
    print(f"accuracy: {accuracy:.1%} on {len(X_test)} held-out digits (backend: {result.backend})")

    left, right = plt.figure(figsize=(10, 4), layout="constrained").subfigures(1, 2)
    result.plot(left.subplots()).set(ylabel="cross-entropy")
    right.suptitle("The hardest held-out digits")
    hardest = np.argsort(-optim.losses.cross_entropy(logits, y_test).numpy())
    for ax, i in zip(right.subplots(3, 4).flat, hardest):
        ax.imshow(X_test[i, :, :, 0], cmap="gray_r")
        ax.set_title(f"{y_test[i]}, read as {guesses[i]}", size=10, color="k" if guesses[i] == y_test[i] else "C3")
        ax.set(xticks=[], yticks=[])
    out.mkdir(exist_ok=True)
    plt.savefig(out / "digits_cnn.png")
    return {"accuracy": accuracy, "backend": result.backend}


if __name__ == "__main__":
    main()
