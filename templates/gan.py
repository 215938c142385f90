"""my_recipe: a GAN (Goodfellow et al. 2014), whose two networks take turns in every step."""

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from common import (
    Config,
    Evaluator,
    Exported,
    Recipe,
    Report,
    Task,
    Turn,
    load_table,
    table_fingerprint,
)

NOISE = 8
MAX_COMPARED = 1000


class Settings(Config):
    """Learn to make rows like those of a CSV of numbers. Without --data, a ring of points."""

    recipe = "my_recipe"

    width: PositiveInt = 64
    """The hidden layers' width."""
    critic_steps: PositiveInt = 1
    """The discriminator's updates for each of the generator's."""
    steps: int | None = 3000
    batch_size: int = 128
    lr: float = 2e-3
    val_fraction: float = 0.2
    eval_every: int = 250


class Gan(nn.Module):
    def __init__(self, width: int, mean: list[float], std: list[float]) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.tensor(mean))
        self.std = nn.Buffer(torch.tensor(std))
        self.generator = network(NOISE, width, len(mean))
        self.discriminator = network(len(mean), width, 1)

    def forward(self, noise: Tensor) -> Tensor:
        return self.generator(noise) * self.std + self.mean

    def realness(self, rows: Tensor) -> Tensor:
        return self.discriminator((rows - self.mean) / self.std)


def network(inputs: int, width: int, outputs: int) -> nn.Module:
    hidden = nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


def generated() -> np.ndarray:
    rng = np.random.default_rng(0)
    angles = rng.uniform(0, 2 * np.pi, 4000)
    return np.column_stack([np.cos(angles), np.sin(angles)]) + rng.normal(0, 0.05, (4000, 2))


def discriminator_loss(gan: Gan, real: Tensor, step: int) -> dict[str, Tensor]:
    fake = gan(torch.randn(len(real), NOISE, device=real.device))
    return {"loss": (F.softplus(-gan.realness(real)) + F.softplus(gan.realness(fake))).mean()}


def generator_loss(gan: Gan, real: Tensor, step: int) -> dict[str, Tensor]:
    fake = gan(torch.randn(len(real), NOISE, device=real.device))
    return {"loss": F.softplus(-gan.realness(fake)).mean()}


def evaluate(gan: Gan, evaluator: Evaluator, rows: Tensor) -> Report:
    """A GAN's losses say little, so take the energy distance (Szekely and Rizzo 2013)."""
    real = rows[:MAX_COMPARED].to(evaluator.device)
    fake = gan(torch.randn(MAX_COMPARED, NOISE).to(real))
    real = real / gan.std
    fake = fake / gan.std
    within = torch.cdist(real, real).mean() + torch.cdist(fake, fake).mean()
    return Report({"energy_distance": (2 * torch.cdist(real, fake).mean() - within).item()})


def build(config: Settings) -> Task:
    data = load_table(config, generated)
    scale = {"mean": data.train.mean(0).tolist(), "std": (data.train.std(0) + 1e-6).tolist()}
    gan = Gan(config.width, **scale)

    def adam(part: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.Adam(part.parameters(), config.lr, betas=config.betas or (0.5, 0.999))

    # In a turn only its own part gets a gradient, so nothing needs to be detached.
    turns = [
        Turn(name="discriminator", trains=gan.discriminator, forward=discriminator_loss),
        Turn(
            name="generator",
            trains=gan.generator,
            forward=generator_loss,
            every=config.critic_steps,
        ),
    ]
    return Task(
        model=gan,
        train_size=len(data.train),
        load=lambda examples: data.train[examples.indices],
        turns=turns,
        reduction="mean",
        optimizer=adam,  # one for each turn, unless a Turn has its own
        evaluate=evaluate,
        best_by="energy_distance",
        val=data.val,
        test=data.test,
        fingerprint=table_fingerprint(data),
        assets=scale,
    )


def restore(saved: Exported[Settings]) -> Gan:
    return saved.load_into(Gan(saved.config.width, **saved.assets))


recipe = Recipe(Settings, build, restore)

if __name__ == "__main__":
    recipe.main()
