# %% [markdown]
# # 14. Sequences and attention
#
# In a sentence or a time series, what matters now may have happened long ago. A network can get at the past in two
# ways. It can carry a summary forward, step by step, or it can keep everything and look back. This lesson follows the
# gradient along both paths, since a network can learn only what its gradient reaches.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
import models
import optim

OUT = Path("out")
OUT.mkdir(exist_ok=True)
plt.rcParams.update({"figure.constrained_layout.use": True, "savefig.dpi": 120})
rng = np.random.default_rng(0)

# %% [markdown]
# ## A loop with a memory
#
# A recurrent network keeps a state h, and takes in one input at a time: h ← tanh(hW + x). A convolution shares its
# weights across space, and this shares them across time, so one network serves every length. `mg.scan` is the loop.
# Under `jit` it stays a loop, and its derivative is a second loop that runs backwards.


# %%
def recurrent(W, xs):
    last, _ = mg.scan(lambda h, x: (mg.tanh(h @ W + x), None), np.zeros(len(W)), xs)
    return last


STEPS, WIDTH = 60, 64
W, xs = rng.normal(size=(WIDTH, WIDTH)) / np.sqrt(WIDTH), 0.1 * rng.normal(size=(STEPS, WIDTH))
picture = mg.draw(recurrent, W, xs)
picture.write(OUT / "14_loop.png")
picture

# %% [markdown]
# ## Gradients through time
#
# To reach an input t steps back, the cotangent is multiplied t times by Wᵀ and by the slope of tanh. A product of many
# factors shrinks or grows geometrically, unless they are very near 1. So the gradient vanishes or explodes, and
# training need not keep W on the ridge between.
#
# A gate mends this. A GRU makes its new state a blend, h ← z·h + (1 − z)·candidate, where z is a sigmoid that it
# computes from the input and the state. Along the path through z·h, the factor is just z, which the network can push
# towards 1 for as long as it wants to remember. An LSTM's forget gate does the same. We set the gate's bias by hand.


# %%
def reach(f):
    """How much the last state depends on each input, from the latest to the earliest."""
    with mg.no_grad():  # a plain array, although f may have parameters
        sizes = np.linalg.norm(mg.grad(lambda xs: f(xs).sum())(xs), axis=-1)[::-1]
    return sizes / sizes[0]


fig, (left, right) = plt.subplots(1, 2, figsize=(10.5, 4), sharey=True)
plain = {scale: reach(lambda xs, scale=scale: recurrent(scale * W, xs)) for scale in (0.5, 1.0, 3.0)}
for scale, sizes in plain.items():
    left.semilogy(sizes, label=f"W × {scale}")
left.set(xlabel="steps back", ylabel="size of the gradient", title="A plain recurrence", ylim=(1e-12, 1e8))
left.legend()
assert plain[0.5][-1] < 1e-12 and plain[3.0][-1] > 1e3

for bias in (0.0, 2.0, 5.0):
    gru = models.GRU(WIDTH, WIDTH, seed=0, dtype=np.float64)
    gru.bias_hidden = np.repeat([0.0, bias, 0.0], WIDTH)  # z is the second of its three parts
    sizes, gate = reach(lambda xs, gru=gru: gru(xs[None])[1]), 1 / (1 + np.exp(-bias))
    (line,) = right.semilogy(sizes, label=f"bias {bias:g}: z ≈ {gate:.3f}")
    right.semilogy(gate ** np.arange(STEPS), "--", color=line.get_color(), linewidth=1)
right.set(xlabel="steps back", title="A GRU, with the powers of z dashed")
right.legend()
fig.savefig(OUT / "14_gradients.png")

assert 0.5 < sizes[-1] < 1

# %% [markdown]
# The paths through the candidate add to that through z. When a gradient does explode, `optim.Clipped` keeps
# the step short. Nothing so simple brings back one that has vanished.
#
# ## Attention
#
# Even a perfect gate must squeeze the whole past into one vector. Attention keeps every position, and looks things up.
# Each position makes a **query** (what it wants), a **key** (what it offers) and a **value** (what it hands over), all
# by linear maps. It then takes a mean of the values, weighted by how well their keys match its query:
#
# $$\text{attention}(Q, K, V) = \text{softmax}\left(\frac{Q K^\top}{\sqrt d}\right) V.$$
#
# Any position is now one step from any other, at the price of a score for every pair. `models.Attention` runs several
# such heads side by side, and mixes their results by one more linear map. With one head, this is all of it:


# %%
def weights_of(layer, x):
    queries, keys = layer.query(x), layer.key(x)
    return mg.softmax(queries @ keys.mT / np.sqrt(keys.shape[-1]))


layer, x = models.Attention(16, heads=1, seed=0, dtype=np.float64), rng.normal(size=(1, 10, 16))
assert np.allclose(layer.predict(x), layer.out(weights_of(layer, x) @ layer.value(x)).numpy())

# %% [markdown]
# Three details matter.
#
# - **The √d.** A sum of d random products has the deviation √d. Without the division, the softmax of a wide layer
#   starts out with all its weight on one key, where its slope is nearly 0.
# - **The mask.** A model that predicts the next token must not see it. `causal=True` gives later keys the score −∞, so
#   all positions can be trained at once. The Jacobian shows who sees whom.
# - **The order.** Shuffle the positions, and the outputs are only shuffled. Attention sees a set, so each input must be
#   told where it stands.

# %%
fig, (left, right) = plt.subplots(1, 2, figsize=(10, 4))
widths = 4 ** np.arange(6)
scores = np.array([(rng.normal(size=(200, 10, d)) @ rng.normal(size=(200, d, 1)))[..., 0] for d in widths])
for name, divisor in {"divided by √d": np.sqrt(widths)[:, None, None], "not divided": 1}.items():
    largest = mg.softmax(scores / divisor).max(axis=-1).mean(axis=-1).numpy()
    left.semilogx(widths, largest, "o-", label=name)
left.set(xlabel="width d", ylabel="largest of 10 weights", title="Random queries and keys", ylim=(0, 1))
left.legend()
assert largest[-1] > 0.9

causal = models.Attention(16, heads=2, causal=True, seed=0, dtype=np.float64).freeze()
influence = np.sqrt(np.sum(mg.jacrev(lambda x: causal(x[None])[0])(x[0]) ** 2, axis=(1, 3)))
fig.colorbar(right.imshow(influence, cmap="Blues"), label="size of the derivative")
right.set(xlabel="input position", ylabel="output position", title="A causal layer")
fig.savefig(OUT / "14_attention.png")
assert np.array_equal(influence > 0, np.tri(10) > 0)

order = rng.permutation(10)
assert np.allclose(layer.predict(x[:, order]), layer.predict(x)[:, order])

# %% [markdown]
# ## A task for both
#
# Read 12 random symbols, and write them backwards. The recurrent model reads with one GRU, and writes with a second
# that starts from the first one's last state. The other model adds a learned vector for each position to each symbol's
# vector, attends once, and adds the result to its input. That sum is a *residual* path, along which the gradient passes
# unchanged. Give it a small dense network after the attention, and it is one block of a transformer.

# %%
LENGTH, SYMBOLS, SIZE = 12, 10, 32


class Recurrent(models.Module):
    def __init__(self):
        self.symbol, self.head = models.Embedding(SYMBOLS, SIZE, seed=0), models.Linear(SIZE, SYMBOLS, seed=1)
        self.reader, self.writer = models.GRU(SIZE, SIZE, seed=2), models.GRU(1, SIZE, seed=3)

    def forward(self, ids):
        _, summary = self.reader(self.symbol(ids))
        outputs, _ = self.writer(np.zeros((*ids.shape, 1)), summary)
        return self.head(outputs)


class Attentive(models.Module):
    def __init__(self):
        self.symbol, self.head = models.Embedding(SYMBOLS, SIZE, seed=0), models.Linear(SIZE, SYMBOLS, seed=1)
        self.position, self.attend = models.Embedding(LENGTH, SIZE, seed=2), models.Attention(SIZE, heads=1, seed=3)

    def embed(self, ids):
        return self.symbol(ids) + self.position(np.arange(LENGTH))

    def forward(self, ids):
        x = self.embed(ids)
        return self.head(x + self.attend(x))


def sample(rng, n):
    return (rng.integers(SYMBOLS, size=(n, LENGTH)),)


def loss(model, ids):
    return optim.losses.cross_entropy(model(ids), ids[:, ::-1])  # for each sequence, the mean over its positions


(unseen,) = sample(rng, 500)
picture = mg.draw(loss, Attentive(), unseen, depth=0, values=False)
picture.write(OUT / "14_network.png")
picture

# %%
fig, (left, right) = plt.subplots(1, 2, figsize=(10.5, 4))
trained, right_answers = {}, {}
for name, start in {"two GRUs": Recurrent(), "attention": Attentive()}.items():
    run = optim.minimize(optim.Stream(loss, sample), start, optim.Adam(0.01), steps=600, batch_size=32, jit=True)
    trained[name] = run.x
    right_answers[name] = np.mean(run.x.predict(unseen).argmax(axis=-1) == unseen[:, ::-1], axis=0)
    left.plot(np.arange(LENGTH), right_answers[name], "o-", label=name)
left.axhline(1 / SYMBOLS, color="k", linestyle="--", linewidth=1, label="guessing")
left.set(xlabel="output position", ylabel="share of right answers", title="After 600 steps", ylim=(0, 1.05))
left.legend()

model = trained["attention"]
looks = weights_of(model.attend, model.embed(unseen)).numpy().mean(axis=0)
fig.colorbar(right.imshow(looks, cmap="Blues", vmin=0, vmax=1), label="mean weight")
right.set(xlabel="key position", ylabel="query position", title="Where it has learned to look")
fig.savefig(OUT / "14_reversal.png")

assert right_answers["attention"].min() > 0.99 and np.array_equal(looks.argmax(axis=1), np.arange(LENGTH)[::-1])
assert right_answers["two GRUs"][0] > 0.9 and right_answers["two GRUs"][-1] < 0.7

# %% [markdown]
# The GRUs get the symbols that they read last, and lose those that lie far back in both loops. For attention no
# distance is harder than another, and its weights show the rule that it found. But this task suits it. Attention's work
# grows as the square of the length, and its table of positions ends at 12, while a recurrence reads a stream of any
# length in a fixed memory.
#
# ## On paper
#
# 1. For h ← tanh(hW + x), prove that the gradient through t steps has a norm of at most sᵗ times the last cotangent's,
#    where s is the largest singular value of W. Does s > 1 make it explode?
# 2. Prove that attention without a mask or positions commutes with any shuffle of the positions.
#
# ## Exercises
#
# In `tutorials/exercises/14_sequences.py` you write the backward pass through time, set a gate for a given memory,
# write attention with a mask, and choose queries and keys by hand. Grade them with `python -m tutorials.check 14`.
#
# ## Sources
#
# The LSTM is from Hochreiter and Schmidhuber (1997), the GRU from Cho and others (2014), and this form of attention and
# the transformer from Vaswani and others (2017).
