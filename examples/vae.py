"""A variational autoencoder (Kingma and Welling, 2014) that lays the digits out on a plane, and draws new ones."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

import minigrad as mg
import models
import optim


class VAE(models.Module):
    def __init__(self, width):
        self.encoder = models.MLP([64, width, width, 4], "silu", seed=0)  # two means and two log-variances
        self.decoder = models.MLP([2, width, width, 64], "silu", seed=1)  # the log-odds of ink in each pixel

    def forward(self, pixels):
        """The negative evidence lower bound of each image."""
        mean, log_variance = np.split(self.encoder(pixels), 2, axis=1)
        code = mean + mg.exp(log_variance / 2) * mg.random.normal(mean.shape)  # fresh noise at every step
        logits = self.decoder(code)
        reconstruction = optim.losses.logistic(logits, pixels)  # summed over the pixels
        divergence = (mean**2 + mg.exp(log_variance) - 1 - log_variance).sum(axis=1) / 2
        return reconstruction + divergence


def main(out=Path("out"), width=128, epochs=300):
    X, y = load_digits(return_X_y=True)
    X = (X / 16).astype(np.float32)
    problem = optim.FiniteSum(lambda vae, pixels: vae(pixels), X)
    result = optim.minimize(problem, VAE(width), optim.Adam(2e-3), epochs=epochs, batch_size=64, seed=0)

    ink = X.mean(axis=0).clip(1e-6)
    baseline = -(ink * np.log(ink) + (1 - ink) * np.log1p(-ink)).sum()
    print(f"negative ELBO: {result.value:.2f} nats an image, against {baseline:.2f} for the mean image")

    codes = result.x.encoder.predict(X)[:, :2]
    ticks = np.linspace(-1.8, 1.8, 10)
    grid = np.stack(np.meshgrid(ticks, ticks[::-1]), axis=-1)
    drawn = mg.sigmoid(result.x.decoder.predict(grid)).numpy().reshape(10, 10, 8, 8)
    sheet = np.pad(drawn, [(0, 0), (0, 0), (1, 1), (1, 1)]).transpose(0, 2, 1, 3).reshape(100, 100)

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4.6), layout="constrained")
    points = left.scatter(*codes.T, c=y, s=6, cmap="tab10", vmin=-0.5, vmax=9.5)
    figure.colorbar(points, ticks=range(10), label="digit, which the model never saw")
    left.set(title="The code of each image")
    right.imshow(sheet, cmap="gray_r", extent=(-2, 2, -2, 2))
    right.set(title="The image of each code")
    out.mkdir(exist_ok=True)
    figure.savefig(out / "vae.png")
    return {"loss": result.value, "baseline": baseline}


if __name__ == "__main__":
    main()
