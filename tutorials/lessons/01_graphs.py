# %% [markdown]
# # 1. Tensors and computation graphs
#
# A formula is a sequence of small operations. Record them, and the chain rule gives the derivative.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg

OUT = Path("out")
OUT.mkdir(exist_ok=True)
plt.rcParams.update({"figure.constrained_layout.use": True, "savefig.dpi": 120})

# %%
x = mg.Tensor(3.0, requires_grad=True, name="x")
picture = mg.draw(x * x + x, grads=True)
picture.write(OUT / "01_graph.png")
picture

# %%
grid = np.linspace(-2, 2, 200)
fig, ax = plt.subplots(figsize=(6, 3.5))
ax.plot(grid, mg.vmap(mg.grad(mg.tanh))(grid))
ax.set(xlabel="x", ylabel="slope of tanh")
fig.savefig(OUT / "01_slope.png")

# %% [markdown]
# ## Exercises
#
# Fill in `tutorials/exercises/01_graphs.py`, and grade it with `python -m tutorials.check 01`.
