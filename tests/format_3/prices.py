"""prices: learns the last column of a table of numbers from the other columns."""

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from common import Config, Evaluator, Exported, Recipe, Report, Task, load_table, table_fingerprint


class Settings(Config):
    """Train a regression. --data is a CSV; without it, the rows are generated."""

    recipe = "prices"

    width: PositiveInt = 64
    """The hidden layers' width. This text is the help of --width."""
    val_fraction: float = 0.1
    eval_every: int = 250


class Model(nn.Module):
    def __init__(self, width: int, mean: list[float], std: list[float]) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.tensor(mean))
        self.std = nn.Buffer(torch.tensor(std))
        hidden = nn.Linear(len(mean) - 1, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
        self.layers = nn.Sequential(*hidden, nn.Linear(width, 1))

    def forward(self, x: Tensor) -> Tensor:
        y = self.layers((x - self.mean[:-1]) / self.std[:-1])[:, 0]
        return y * self.std[-1] + self.mean[-1]


def generated() -> np.ndarray:
    x = np.random.default_rng(0).normal(size=(2000, 3))
    return np.column_stack([x, np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2]])


def build(config: Settings) -> Task:
    data = load_table(config, generated)
    scale = {"mean": data.train.mean(0).tolist(), "std": (data.train.std(0) + 1e-6).tolist()}

    def forward(model: Model, rows: Tensor, step: int) -> dict[str, Tensor]:
        errors = (model(rows[:, :-1]) - rows[:, -1]) / scale["std"][-1]
        return {"loss": errors.square().sum()}  # a sum: Lockstep divides by the whole batch

    def evaluate(model: Model, evaluator: Evaluator, rows: Tensor) -> Report:
        def loss_sum(part: Tensor) -> float:
            return forward(model, part.to(evaluator.device), 0)["loss"].item()

        return Report({"loss": sum(evaluator.map_batches(loss_sum, rows.split(256))) / len(rows)})

    return Task(
        model=Model(config.width, **scale),
        train_size=len(data.train),
        load=lambda examples: data.train[examples.indices],  # augment with examples.generators()
        forward=forward,
        evaluate=evaluate,
        val=data.val,
        test=data.test,
        fingerprint=table_fingerprint(data),  # a resume on other data is refused
        assets=scale,  # stored in model/, for `restore`
    )


def restore(saved: Exported[Settings]) -> Model:
    return saved.load_into(Model(saved.config.width, **saved.assets))


recipe = Recipe(Settings, build, restore)

if __name__ == "__main__":
    recipe.main()
