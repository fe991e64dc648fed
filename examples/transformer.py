"""A small transformer that learns the next character of the help pages that come with Python, and writes its own."""

import re
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import minigrad as mg
import models
import optim


class Transformer(models.Module):
    def __init__(self, letters, width):
        self.letters = models.Embedding(letters, width)
        self.blocks = [models.TransformerBlock(width, 4, causal=True, rotary=True) for _ in range(2)]
        self.head = models.Sequential(models.LayerNorm(width), models.Linear(width, letters))

    def forward(self, ids):
        """The logits of the letter after each one: (batch, time) to (batch, time, letters)."""
        return self.head(models.Sequential(self.blocks)(self.letters(ids)))


def loss(model, passages):
    return optim.losses.cross_entropy(model(passages[:, :-1]), passages[:, 1:], reduce="mean")


@mg.jit(static_argnames="length")
def write(model, first, temperature, length):
    """Go on from the first letter of each line, in one compiled loop. The caches spare it the letters before."""

    def next_letter(carry, _):
        letter, caches = carry
        x, caches = model.letters(letter), list(caches)
        for i, block in enumerate(model.blocks):
            x, caches[i] = block(x, cache=caches[i])
        letter = mg.random.categorical(model.head(x) / temperature)
        return (letter, caches), letter[:, 0]

    caches = [block.new_cache(len(first), length) for block in model.blocks]
    return mg.scan(next_letter, (first[:, None], caches), length=length)[1].T


def main(out=Path("out"), span=64, width=64, steps=1000):
    paragraphs = dict.fromkeys(part for page in topics.values() for part in page.split("\n\n"))  # pages repeat some
    text = re.sub(r"[^a-z,.]+", " ", " ".join(paragraphs).lower())
    alphabet, ids = np.unique(list(text), return_inverse=True)
    passages = np.lib.stride_tricks.sliding_window_view(ids, span + 1)
    training, held_out = passages[: -20_000 - span], passages[-20_000::span]

    mg.random.seed(0)
    result = optim.minimize(
        optim.Stream(loss, lambda rng, n: (training[rng.integers(len(training), size=n)],)),
        Transformer(len(alphabet), width),
        optim.Muon(optim.schedules.linear(0.02, steps)),
        steps=steps,
        batch_size=16,
        validation=optim.FiniteSum(loss, held_out),
    )
    out.mkdir(exist_ok=True)
    result.plot().figure.savefig(out / "transformer.png")
    mg.save(out / "transformer.npz", result.x)

    model = mg.load(out / "transformer.npz", like=Transformer(len(alphabet), width))
    spaces = np.zeros(6, int)  # a space comes first in the alphabet
    sample = textwrap.indent("\n".join(map("".join, alphabet[write(model, spaces, 0.7, span)])), "  ")
    shares = np.bincount(ids) / len(ids)
    held_out_loss, baseline = result.history["validation"][-1], -shares @ np.log(shares)
    print(f"held-out loss: {held_out_loss:.2f} nats a letter, against {baseline:.2f} from frequencies alone\n{sample}")
    return {"loss": held_out_loss, "baseline": baseline, "sample": sample}


if __name__ == "__main__":
    main()
