"""my_recipe: a diffusion model (Ho et al. 2020) that learns to make small images."""

import math

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from common import Config, Exported, Recipe, Task, dataset_task, load_image_folder


class Settings(Config):
    """Train a diffusion model. --data is a folder of images; without it, digits."""

    recipe = "my_recipe"

    size: int = Field(16, gt=0, multiple_of=2)
    """The side of an image in pixels."""
    channels: int = Field(32, gt=0, multiple_of=8)
    """Of the first convolution."""
    sampling_steps: PositiveInt = 30
    """From noise to an image."""
    steps: int | None = 1500
    lr: float = 3e-3
    ema: float = 0.99  # validation, the samples and model/ then have the averaged weights
    val_fraction: float = 0.1
    eval_every: int = 250


class Block(nn.Module):
    """A residual block that is told the level of the noise."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.norm = nn.GroupNorm(8, channels)
        self.level = nn.Linear(8, channels)

    def forward(self, x: Tensor, waves: Tensor) -> Tensor:
        hidden = self.norm(self.first(x)) + self.level(waves)[:, :, None, None]
        return x + self.second(F.silu(hidden))


class Denoiser(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, channels, 3, padding=1)
        self.down = nn.Conv2d(channels, 2 * channels, 4, 2, 1)
        self.up = nn.ConvTranspose2d(2 * channels, channels, 4, 2, 1)
        self.blocks = nn.ModuleList(Block(factor * channels) for factor in (1, 2, 2, 1))
        self.head = nn.Conv2d(channels, 3, 3, padding=1)

    def forward(self, noisy: Tensor, angles: Tensor) -> Tensor:
        """Predict the velocity (Salimans and Ho 2022). An angle of 0 is clean, and pi/2 noise."""
        phases = angles[:, None] * 2 ** torch.arange(4, device=angles.device)
        waves = torch.cat([phases.sin(), phases.cos()], dim=1)
        fine = self.blocks[0](self.stem(noisy), waves)
        coarse = self.blocks[2](self.blocks[1](self.down(fine), waves), waves)
        return self.head(self.blocks[3](fine + self.up(coarse), waves))


def loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    images = 2 * batch[0] - 1
    angles = math.pi / 2 * torch.rand(len(images), device=images.device)
    signal, noise_level = angles.cos()[:, None, None, None], angles.sin()[:, None, None, None]
    noise = torch.randn_like(images)
    velocity = signal * noise - noise_level * images
    return F.mse_loss(model(signal * images + noise_level * noise, angles), velocity)


def generate(model: nn.Module, config: Settings, count: int, device: torch.device) -> Tensor:
    """Walk from noise to images from 0 to 1, by DDIM (Song et al. 2021)."""
    x = torch.randn(count, 3, config.size, config.size, device=device)
    turn = math.pi / 2 / config.sampling_steps
    for step in range(config.sampling_steps, 0, -1):
        velocity = model(x, torch.full((count,), step * turn, device=device))
        x = math.cos(turn) * x - math.sin(turn) * velocity
    return (x.clamp(-1, 1) + 1) / 2


def build(config: Settings) -> Task:
    data = load_image_folder(config, config.size)
    return dataset_task(
        config,
        Denoiser(config.channels),
        data.train,
        loss,
        val=data.val,
        test=data.test,
        samples=lambda model, device: {"generated": generate(model, config, 36, device)},
    )


def restore(saved: Exported[Settings]) -> Denoiser:
    return saved.load_into(Denoiser(saved.config.channels))


recipe = Recipe(Settings, build, restore)

if __name__ == "__main__":
    recipe.main()
