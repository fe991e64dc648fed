"""A generative adversarial network (Goodfellow et al., 2014) that learns a ring of eight blobs.

Two networks pull against each other, so there is nothing for `minimize` to minimize. The step is written by hand,
as in PyTorch, and `jit` compiles all of it: the draws, both backward passes and both optimizers.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
import models
import optim

ANGLES = np.arange(8) * np.pi / 4
CENTRES = mg.Tensor(2 * np.column_stack([np.cos(ANGLES), np.sin(ANGLES)]), dtype=np.float32)
SPREAD = 0.1


def real(n):
    return CENTRES[mg.random.integers(8, (n,))] + SPREAD * mg.random.normal((n, 2))


def main(out=Path("out"), width=64, steps=6000):
    mg.random.seed(0)
    generator = models.MLP([8, width, width, 2], "leaky_relu", seed=0)
    critic = models.MLP([2, width, width, 1], "leaky_relu", seed=1)  # the log-odds that a point is real
    adam = optim.Adam(optim.schedules.cosine(2e-3, steps), betas=(0.5, 0.99))
    generator_optimizer = optim.Optimizer(generator.parameters(), adam)
    critic_optimizer = optim.Optimizer(critic.parameters(), adam)

    @mg.jit
    def step():
        fake = generator(mg.random.normal((256, 8)))

        critic_optimizer.zero_grad()
        critic_loss = mg.softplus(-critic(real(256))).mean() + mg.softplus(critic(fake.detach())).mean()
        critic_loss.backward()
        critic_optimizer.step()

        generator_optimizer.zero_grad()
        generator_loss = mg.softplus(-critic(fake)).mean()
        generator_loss.backward()
        generator_optimizer.step()
        return critic_loss, generator_loss

    losses = np.array([step() for _ in range(steps)])

    samples = generator.predict(mg.random.normal((2000, 8)))
    is_near = np.linalg.norm(samples[:, None] - CENTRES.numpy(), axis=2) < 3 * SPREAD
    share, blobs = is_near.any(axis=1).mean(), np.sum(is_near.mean(axis=0) > 0.05)
    print(f"{share:.0%} of the samples lie in a blob, and {blobs} of the 8 blobs are covered")

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4.4), layout="constrained")
    left.plot(losses, linewidth=0.5, label=["critic", "generator"])
    left.set(xlabel="step", ylabel="loss", title="At the balance, the losses are log 4 and log 2")
    left.legend()
    right.scatter(*real(2000).numpy().T, s=3, color="0.7", label="real")
    right.scatter(*samples.T, s=3, color="C1", label="generated")
    right.set(aspect="equal")
    right.legend(loc="center", markerscale=3)
    out.mkdir(exist_ok=True)
    figure.savefig(out / "gan.png")
    return {"share": share, "blobs": blobs, "radius": np.linalg.norm(samples, axis=1).mean()}


if __name__ == "__main__":
    main()
