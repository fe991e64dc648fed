# %% [markdown]
# # 13. Convolutions, dropout and batch norm
#
# The network of lesson 3 knows nothing about images. Shuffle the pixels of every digit in the same way, and it learns
# just as well. This lesson builds knowledge into a network with three layers: one that shares its weights across space,
# one that adds noise, and one that keeps its signals at a steady size. Each can be understood exactly in a small case.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import minigrad as mg
import models
import optim

OUT = Path("out")
OUT.mkdir(exist_ok=True)
plt.rcParams.update({"figure.constrained_layout.use": True, "savefig.dpi": 120})
rng = np.random.default_rng(0)
mg.random.seed(0)

# %% [markdown]
# ## One filter, everywhere
#
# An edge is an edge wherever it lies. So take a small filter w, and apply the same one at every place:
#
# $$y_{i,j} = \sum_{a,b} x_{i+a,\, j+b}\; w_{a,b}.$$
#
# Images have the shape (batch, height, width, channels). A filter spans all the input channels, and a layer has one
# filter for each output channel, so w has the shape (rows, columns, in, out). `padding` adds a border of zeros, and
# `stride` skips places. Here are two filters, set by hand, on a digit that we put at two places of a larger canvas.

# %%
pixels, labels = load_digits(return_X_y=True)
digits = (pixels / 16).reshape(-1, 8, 8, 1).astype(np.float32)


def place(digit, down, across):
    return np.pad(digit, [(down, 6 - down), (across, 6 - across), (0, 0)])


images = np.stack([place(digits[3], 1, 1), place(digits[3], 5, 4)])
rising = np.array([[-1.0, 0, 1]] * 3)
filters = np.stack([rising, rising.T], axis=-1)[:, :, None]
edges = mg.conv(images, filters, padding="same").numpy()

fig, axes = plt.subplots(2, 3, figsize=(7.5, 5))
for row, image, found in zip(axes, images, edges):
    row[0].imshow(image, cmap="gray_r")
    for ax, channel in zip(row[1:], (0, 1)):
        ax.imshow(found[..., channel], cmap="RdBu_r", vmin=-3, vmax=3)
for ax, title in zip(axes[0], ["the image", "ink rises to the right", "ink rises downwards"]):
    ax.set_title(title)
plt.setp(axes, xticks=[], yticks=[])
fig.savefig(OUT / "13_filters.png")

assert np.allclose(np.roll(edges[0], (4, 3), axis=(0, 1)), edges[1])

# %% [markdown]
# Move the input, and the output moves with it. A convolution is still a linear map, so it has a matrix, which is its
# Jacobian. In one dimension we can look at it: each row is the row before, moved along by the stride. A dense layer
# would learn all these entries one by one, and this one has three to learn.
#
# The backward pass multiplies by the transpose, which hands each cotangent back to its window. That is a layer too,
# `conv_transpose`, and it makes a signal longer. The gradient of a weight adds up over all the places that used it.

# %%
w = np.array([1.0, 2.0, 3.0])[:, None, None]
fig, axes = plt.subplots(1, 2, figsize=(9, 3.6))
for ax, stride in zip(axes, (1, 2)):
    matrix = mg.jacrev(lambda x, stride=stride: mg.conv(x[None, :, None], w, stride).ravel())(np.zeros(11))
    ax.imshow(matrix, cmap="Blues", vmax=4)
    for (i, j), entry in np.ndenumerate(matrix):
        ax.text(j, i, f"{entry:g}" if entry else "", ha="center", va="center")
    ax.set(xlabel="input", ylabel="output", title=f"The filter (1, 2, 3) with stride {stride}")
    g = rng.normal(size=len(matrix))
    assert np.allclose(mg.conv_transpose(g[None, :, None], w, stride).ravel(), matrix.T @ g)
fig.savefig(OUT / "13_matrix.png")

# %% [markdown]
# ## Dropout
#
# While it trains, dropout sets each input to 0 with probability p, and divides the others by 1 − p, so that the mean
# stays. No unit can then count on any one other. To predict, it does nothing.
#
# For least squares we can say exactly what that noise does. It leaves the prediction ⟨w, x⟩ unbiased, and gives it a
# variance, which adds to the expected loss:
#
# $$\mathbb E\, (\langle w, \tilde x \rangle - y)^2 = (\langle w, x \rangle - y)^2 + \frac{p}{1 - p} \sum_j w_j^2
# x_j^2.$$
#
# So dropout is a ridge penalty, in which each weight is charged by the mean square of its input. Let us train with the
# noise, and compare with that formula. Two columns are nearly equal, and only the first is in the true model.

# %%
X = rng.normal(size=(200, 3))
X[:, 1] = X[:, 0] + 0.3 * X[:, 1]
y = X @ [2.0, 0.0, -1.0]


def ridge(p):
    return np.linalg.solve(X.T @ X + p / (1 - p) * np.diag(np.sum(X**2, axis=0)), X.T @ y)


fig, ax = plt.subplots(figsize=(6.5, 4))
shares = np.linspace(0, 0.9, 91)
ax.plot(shares, [ridge(p) for p in shares], label=["w₁: the true column", "w₂: its near copy", "w₃"])
for p in (0.05, 0.2, 0.5, 0.8):
    drop = models.Dropout(p)
    problem = optim.FiniteSum(lambda w, X, y, drop=drop: optim.losses.squared(drop(X) @ w, y), X, y)
    average = optim.Averaged(optim.SGD(0.1), start=300)
    trained = optim.minimize(problem, np.zeros(3), average, steps=1000, batch_size=100)
    ax.scatter([p] * 3, trained.x, c=["C0", "C1", "C2"])
    assert np.allclose(trained.x, ridge(p), atol=0.03)
ax.set(xlabel="p", ylabel="weight", title="Trained with dropout (dots), and the ridge formula (lines)")
ax.legend()
fig.savefig(OUT / "13_dropout.png")

# %% [markdown]
# A little dropout makes the two similar columns share the work, and more of it shrinks everything.
#
# ## Batch norm
#
# Each layer multiplies the size of its signal by some factor, and a deep network raises that factor to a power. Lesson
# 3 chose the starting weights with care to make it 1. Batch norm enforces it: it subtracts each channel's mean over the
# batch, divides by its deviation, and then applies a gain and a shift that are learned.

# %%
signal = rng.normal(size=(256, 64))
weights = [rng.normal(size=(64, 64)) * np.sqrt(2 / 64) for _ in range(12)]
norm = models.BatchNorm(64, dtype=np.float64)

fig, (left, right) = plt.subplots(1, 2, figsize=(10.5, 4))
for colour, scale in zip(["C0", "C1", "C2"], (0.5, 1, 2)):
    for style, between in [("-", lambda z: z), ("--", norm)]:
        h, sizes = signal, []
        for W in weights:
            h = mg.relu(between(h @ (scale * W)))
            sizes.append(np.sqrt(np.mean(h.numpy() ** 2)))
        left.semilogy(range(1, 13), sizes, style, color=colour, label=f"weights × {scale}" if style == "-" else None)
    assert np.allclose(sizes, np.sqrt(0.5), rtol=0.05)
left.set(xlabel="layer", ylabel="size of the signal", title="With batch norm (dashed), the scale is forgotten")
left.legend()

norm, means = models.BatchNorm(1), []
for step in range(120):
    norm(rng.normal(3 if step < 60 else 1, 2, size=(32, 1)))
    means.append(norm.mean.value.item())
right.plot(means, label="the layer's state `mean`")
right.plot(np.where(np.arange(120) < 60, 3, 1), "k--", linewidth=1, label="the true mean")
right.set(xlabel="batches", title="Running statistics follow the data")
right.legend()
fig.savefig(OUT / "13_batch_norm.png")

assert abs(means[59] - 3) < 0.3 and abs(means[-1] - 1) < 0.3

# %% [markdown]
# Two things follow. First, the loss no longer depends on the length of the weights before the layer, so their gradient
# is at right angles to them, and halves when they double. A step that is too long lengthens the weights, which shortens
# the next steps.
#
# Second, in training a row's output depends on the other rows of its batch. A prediction must not, so the layer keeps
# running means and variances, and uses those in evaluation. They are `mg.State`s: saved with the model, and moved by
# the forward pass and not by a gradient. `.eval()` and `.train()` switch both of our layers, and `.predict` always
# evaluates.

# %%
norm = models.BatchNorm(64, eps=1e-12, dtype=np.float64).freeze()
slope = mg.grad(lambda W: mg.sum(mg.relu(norm(signal @ W))))
assert np.allclose(np.sum(slope(weights[0]) * weights[0], axis=0), 0, atol=1e-6)
assert np.allclose(slope(2 * weights[0]), slope(weights[0]) / 2)

assert not np.allclose(norm(signal[:8]).numpy()[0], norm(signal[:16]).numpy()[0])
assert np.allclose(norm.predict(signal[:8])[0], norm.predict(signal[:16])[0])

# %% [markdown]
# ## Digits that wander
#
# Now all three together. Each block is a convolution, batch norm and a bend. Pooling keeps the largest value of each
# window, so that the next filters see more of the image. At the end we pool over the whole canvas, which asks whether a
# feature is there, and no longer where.


# %%
def block(n_in, n_out, seed):
    conv = models.Conv(n_in, n_out, (3, 3), padding="same", bias=False, seed=seed)  # batch norm would remove a bias
    return models.Sequential(conv, models.BatchNorm(n_out), mg.relu)


class Reader(models.Module):
    def __init__(self):
        self.strokes, self.pool, self.parts = block(1, 16, 0), models.MaxPool((2, 2)), block(16, 32, 1)
        self.shapes, self.drop, self.head = block(32, 32, 2), models.Dropout(0.2), models.Linear(32, 10, seed=3)

    def forward(self, x):
        features = self.shapes(self.parts(self.pool(self.strokes(x))))
        return self.head(self.drop(features.max(axis=(1, 2))))


picture = mg.draw(Reader(), images)
picture.write(OUT / "13_network.png")
picture

# %% [markdown]
# Pass `depth=2` to open the layers too. We put each digit at a random one of 49 places, and train beside a dense
# network of about as many parameters.

# %%
wandering = np.stack([place(digit, *rng.integers(7, size=2)) for digit in digits])
X_train, X_test, y_train, y_test = train_test_split(wandering, labels, stratify=labels, random_state=0)
problem = optim.FiniteSum(lambda model, X, y: optim.losses.cross_entropy(model(X), y), X_train, y_train)
right_answers = {
    "training": lambda model: np.mean(model.predict(X_train[:300]).argmax(axis=1) == y_train[:300]),
    "held out": lambda model: np.mean(model.predict(X_test).argmax(axis=1) == y_test),
}
starts = {"convolutional": Reader(), "dense": models.Sequential(models.Flatten(), models.MLP([196, 70, 10], seed=0))}

fig, ax = plt.subplots(figsize=(7, 4))
scores = {}
for name, start in starts.items():
    run = optim.minimize(problem, start, optim.Adam(0.005), epochs=12, record=7, monitor=right_answers, jit=True)
    size, scores[name] = sum(p.size for p in start.parameters()), run.history["held out"][-1]
    (line,) = ax.plot(run.history["passes"], run.history["held out"], label=f"{name}, {size:,} parameters")
    ax.plot(run.history["passes"], run.history["training"], ":", color=line.get_color())
    print(f"{name:14} {scores[name]:.1%} of the held-out digits are right")
ax.set(xlabel="epochs", ylabel="share of right answers", title="Held-out digits, and training digits (dotted)")
ax.legend()
fig.savefig(OUT / "13_training.png")

assert scores["convolutional"] > 0.93 and scores["dense"] < 0.8

# %% [markdown]
# The dense network must learn each digit anew at each place, from fewer than three examples of it there. The
# convolutional one learns from all the places at once.
#
# ## On paper
#
# 1. Derive the lesson's formula for the expected squared loss under dropout.
# 2. Suppose that f(cw) = f(w) for all c > 0, as behind batch norm. Prove that ⟨∇f(w), w⟩ = 0, that ∇f(cw) = ∇f(w)/c,
#    and that a step of gradient descent never shortens w.
#
# ## Exercises
#
# In `tutorials/exercises/13_convolutions.py` you write a convolution and its reverse rule, work out how far a stack of
# them sees, write dropout, and make batch norm free. Grade them with `python -m tutorials.check 13`.
#
# ## Sources
#
# Dropout is from Hinton and others (2012), and batch norm from Ioffe and Szegedy (2015). The digits are E. Alpaydin's
# (1998), from the UCI repository, as shipped with scikit-learn.
