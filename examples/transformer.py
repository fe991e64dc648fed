"""A small transformer that learns the next character of the help pages that come with Python, and writes its own."""

import re
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
import models
import optim


class Block(models.Module):
    def __init__(self, width, rng):
        self.attend = models.Sequential(models.LayerNorm(width), models.Attention(width, 4, causal=True, seed=rng))
        self.think = models.Sequential(models.LayerNorm(width), models.MLP([width, 4 * width, width], "gelu", rng))

    def forward(self, x):
        x = x + self.attend(x)
        return x + self.think(x)


class Transformer(models.Module):
    def __init__(self, letters, span, width):
        rng = np.random.default_rng(0)
        self.letters = models.Embedding(letters, width, seed=rng)
        self.places = models.Embedding(span, width, seed=rng)
        self.blocks = models.Sequential(Block(width, rng), Block(width, rng))
        self.head = models.Sequential(models.LayerNorm(width), models.Linear(width, letters, seed=rng))

    def forward(self, ids):
        """The logits of the letter after each one: (batch, time) to (batch, time, letters)."""
        return self.head(self.blocks(self.letters(ids) + self.places(np.arange(ids.shape[1]))))


def loss(model, passages):
    logits = model(passages[:, :-1])
    return optim.losses.cross_entropy(logits.reshape(-1, logits.shape[-1]), passages[:, 1:].reshape(-1)).mean()


@mg.jit
def write(model, start, temperature):
    """Draw 400 letters, each given those just before it, in one compiled loop."""

    def next_letter(recent, _):
        letter = mg.random.categorical(model(recent[None])[0, -1] / temperature)
        return mg.concatenate([recent[1:], letter[None]]), letter

    return mg.scan(next_letter, start, length=400)[1]


def main(out=Path("out"), span=32, width=64, steps=2000):
    paragraphs = dict.fromkeys(part for page in topics.values() for part in page.split("\n\n"))  # pages repeat some
    text = re.sub(r"[^a-z,.]+", " ", " ".join(paragraphs).lower())
    alphabet, ids = np.unique(list(text), return_inverse=True)
    passages = np.lib.stride_tricks.sliding_window_view(ids, span + 1)
    training, held_out = passages[: -20_000 - span], passages[-20_000::span]

    result = optim.minimize(
        optim.Stream(loss, lambda rng, n: (training[rng.integers(len(training), size=n)],)),
        Transformer(len(alphabet), span, width),
        optim.Adam(optim.schedules.cosine(5e-3, steps)),
        steps=steps,
        batch_size=16,
        validation=optim.FiniteSum(loss, held_out),
        record=11,
        seed=0,
    )
    shares = np.bincount(ids) / len(ids)
    held_out_loss, baseline = result.history["validation"][-1], -shares @ np.log(shares)
    mg.random.seed(0)
    sample = textwrap.fill("".join(alphabet[write(result.x, held_out[0, :span], 0.7)]), 48)
    print(f"held-out loss: {held_out_loss:.2f} nats a letter, against {baseline:.2f} from frequencies alone\n{sample}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    result.plot(left).set(ylabel="nats a letter")
    right.text(0, 0.5, sample, family="monospace", size=11, verticalalignment="center")
    right.set_title("What it writes")
    right.set_axis_off()
    out.mkdir(exist_ok=True)
    figure.savefig(out / "transformer.png")
    return {"loss": held_out_loss, "baseline": baseline, "sample": sample}


if __name__ == "__main__":
    main()
