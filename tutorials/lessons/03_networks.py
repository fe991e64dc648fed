# %% [markdown]
# # 3. Build and train a network
#
# Training takes a model with parameters, a loss that says how wrong it is, and a loop that moves the parameters
# against the gradient. We write the model and the loop by hand on a problem that we can see, and then let the library
# run the loop on handwritten digits.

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

# %% [markdown]
# ## A problem that no line separates
#
# Our data is a pinwheel with four arms, of alternating classes. A model gives each point a score z, and the
# probability 1/(1 + e⁻ᶻ) of class 1. The logistic loss is minus the log of the probability given to the true class,
# so a model that always says "fifty-fifty" has the loss log 2.
#
# No linear model does better here. With each point x, the data holds −x in the same class, so the weights w and −w
# have the same loss. The loss is convex, so their midpoint w = 0 is at least as good as either. That leaves a
# constant score, and since the classes are equally large, the best constant is 0.


# %%
def pinwheel(per_arm):
    radius = rng.uniform(0.3, 2.0, 2 * per_arm)
    label = np.repeat([0, 1], per_arm)
    angle = label * np.pi / 2 + 1.2 * radius + 0.15 * rng.standard_normal(2 * per_arm)
    half = np.column_stack([radius * np.cos(angle), radius * np.sin(angle)])
    return np.concatenate([half, -half]), np.concatenate([label, label])


X, y = pinwheel(75)


def loss(model, X, y):
    return optim.losses.logistic(model(X)[:, 0], y).mean()


line = optim.minimize(optim.FiniteSum(loss, X, y), models.Linear(2, 1, seed=0, dtype=np.float64), optim.LBFGS())
print(f"the best linear model has the loss {line.value:.6f}; log 2 = {np.log(2):.6f}")
assert np.isclose(line.value, np.log(2))

# %% [markdown]
# ## A hidden layer
#
# Stacking linear maps gives another linear map, so we put a bend between them. Each hidden unit computes
# tanh(w·x + b), a soft step across a line of its own, and the output is a weighted sum of these steps.
#
# A `Module` is an object whose Tensors with `requires_grad=True` are its parameters. The weights start at random,
# because units that start equal get equal gradients and stay equal for ever. Their scale, 1/√(inputs), keeps a unit's
# input of order 1, where tanh is not yet flat.


# %%
class Network(models.Module):
    def __init__(self, width, activation):
        self.W1 = mg.Tensor(rng.standard_normal((2, width)) / np.sqrt(2), requires_grad=True)
        self.b1 = mg.Tensor(rng.standard_normal(width), requires_grad=True)
        self.W2 = mg.Tensor(rng.standard_normal((width, 1)) / np.sqrt(width), requires_grad=True)
        self.b2 = mg.Tensor(np.zeros(1), requires_grad=True)
        self.activation = activation

    def forward(self, X):
        return self.activation(X @ self.W1 + self.b1) @ self.W2 + self.b2


network = Network(16, mg.tanh)
picture = mg.draw(network, X)
picture.write(OUT / "03_network.png")
picture

# %% [markdown]
# Here is its loss, to explore. Click the network to enter it, and a node to see its values and its gradient.

# %%
picture = mg.draw(lambda network: loss(network, X, y), network, grads=True)
picture.write(OUT / "03_loss.html")
picture.explore()

# %% [markdown]
# ## The training loop
#
# Each round clears the old gradients (lesson 1 says why), records the loss, sweeps back, and takes a step. Adam is
# gradient descent with a step size for each parameter; lesson 8 takes it apart. As a control, we also train the same
# network without its tanh.


# %%
def train(model, steps):
    optimizer = optim.Optimizer(model.parameters(), optim.Adam(0.03))
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        value = loss(model, X, y)
        value.backward()
        optimizer.step()
        losses.append(value.item())
    return np.array(losses)


losses = train(network, 500)
flat_losses = train(Network(16, lambda z: z), 500)

X_new, y_new = pinwheel(500)
accuracy = np.mean((network.predict(X_new)[:, 0] > 0) == y_new)
print(f"the network has the loss {losses[-1]:.4f}, and is right on {accuracy:.1%} of new points")
assert accuracy > 0.97 and flat_losses.min() >= np.log(2) - 1e-12

fig, (left, right) = plt.subplots(1, 2, figsize=(10.5, 4.2))
left.semilogy(losses, label="with tanh")
left.semilogy(flat_losses, label="without tanh")
left.axhline(np.log(2), color="k", linestyle="--", linewidth=1, label="log 2, the limit of linear models")
left.set(xlabel="step", ylabel="logistic loss", title="Training")
left.legend()

axis = np.linspace(-2.2, 2.2, 150)
plane = np.stack(np.meshgrid(axis, axis), axis=-1)
probability = mg.sigmoid(network.predict(plane)[..., 0]).numpy()
shading = right.contourf(axis, axis, probability, np.linspace(0, 1, 11), cmap="RdBu_r", alpha=0.55)
right.contour(axis, axis, probability, [0.5], colors="k")
right.scatter(*X.T, c=y, cmap="RdBu_r", vmin=-0.1, vmax=1.1, s=18, edgecolors="white", linewidths=0.4)
right.set(xlabel="$x_1$", ylabel="$x_2$", title="The data and the decision boundary", aspect="equal")
fig.colorbar(shading, label="probability of class 1 (red)")
fig.savefig(OUT / "03_boundary.png")

# %% [markdown]
# The curved boundary is built from straight ingredients. Here are the eight hidden units with the largest output
# weights: each is a step across one line. In the 16 coordinates that the units provide, a hyperplane does separate the
# classes, and the last layer is that hyperplane.

# %%
hidden = mg.tanh(plane @ network.W1 + network.b1).numpy()
weights = network.W2.numpy()[:, 0]
fig, axes = plt.subplots(2, 4, figsize=(10, 5), sharex=True, sharey=True)
for ax, unit in zip(axes.flat, np.argsort(-abs(weights))):
    image = ax.pcolormesh(axis, axis, hidden[..., unit], cmap="PuOr", vmin=-1, vmax=1)
    ax.set(title=f"output weight {weights[unit]:+.1f}", aspect="equal")
fig.supxlabel("$x_1$")
fig.supylabel("$x_2$")
fig.colorbar(image, ax=axes, label="the unit's value")
fig.savefig(OUT / "03_units.png")

# %% [markdown]
# ## Digits
#
# Real data needs few changes. An 8 × 8 image is 64 inputs. Ten classes need ten scores, and the cross-entropy is minus
# the log of the true class's share in their softmax, so guessing has the loss log 10. Each step looks at 32 random
# rows and not at all of them. And we keep some rows aside, because the loss on the training rows flatters the model.
#
# `models.MLP` is our `Network` with any number of layers. `optim.minimize` is our loop; with `jit=True` it compiles
# the gradient, the update and the loop together (lesson 4). It returns a trained copy and leaves the start alone.

# %%
images, labels = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(images / 16, labels, stratify=labels, random_state=0)


def cross_entropy(model, X, y):
    return optim.losses.cross_entropy(model(X), y)


result = optim.minimize(
    optim.FiniteSum(cross_entropy, X_train, y_train),
    models.MLP([64, 64, 10], seed=0),
    optim.Adam(3e-3),
    epochs=60,
    validation=optim.FiniteSum(cross_entropy, X_test, y_test),
    jit=True,
)
guesses = result.x.predict(X_test).argmax(axis=1)
print(f"{np.mean(guesses == y_test):.1%} of {len(y_test)} held-out digits are right, after {result.steps:,} steps")
assert np.mean(guesses == y_test) >= 0.96 and result.history["validation"][-1] > 3 * result.value

ax = result.plot()
ax.axhline(np.log(10), color="k", linestyle="--", linewidth=1, label="log 10: guessing")
ax.set(ylabel="cross-entropy", title="The training loss keeps falling; the held-out loss does not")
ax.legend(loc="center right", bbox_to_anchor=(1, 0.72))
ax.figure.savefig(OUT / "03_digits.png")

# %% [markdown]
# The gap between those curves is the subject of lesson 5.
#
# We cannot see a loss in 4,810 dimensions, but we can see slices of it. The first is the plane in which the run moved
# most. The second has two random directions, along which each unit's weights move in proportion to their length.

# %%
fig, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2))
result.plot_path(left).set_title("The path of training")
optim.plot_landscape(result.problem, result.x, right).set_title("Around the trained weights")
fig.savefig(OUT / "03_landscape.png")

# %% [markdown]
# Last, always look at what a model gets wrong.

# %%
mistakes = np.flatnonzero(guesses != y_test)[:8]
fig, axes = plt.subplots(1, len(mistakes), figsize=(10, 1.9), squeeze=False)
for ax, row in zip(axes.flat, mistakes):
    ax.imshow(X_test[row].reshape(8, 8), cmap="gray_r")
    ax.set(title=f"{y_test[row]} read as {guesses[row]}", xticks=[], yticks=[])
fig.suptitle("Some of the held-out digits that the network gets wrong")
fig.savefig(OUT / "03_mistakes.png")

# %% [markdown]
# ## On paper
#
# 1. Show that the gradient of the cross-entropy in the scores z is softmax(z) minus the indicator of the true class.
#    Why do its entries add up to 0?
# 2. Two hidden units start with equal incoming weights, equal biases and equal outgoing weights. Prove that gradient
#    descent keeps them equal.
#
# ## Exercises
#
# Write a cross-entropy that cannot overflow, a network's backward pass, starting weights for a deep network, and a
# network that computes parity. Fill in `tutorials/exercises/03_networks.py`, and grade it with
# `python -m tutorials.check 03`.
#
# ## Sources
#
# J. Fadili, *Stochastic optimization in machine learning* (CIMPA school, 2025).
# The digits are E. Alpaydin's (1998), from the UCI repository, as shipped with scikit-learn.
