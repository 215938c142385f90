"""A loss that couples examples is caught or taken rightly, and other data is no resume."""

import pytest
import torch
from harness import distance, read, weights
from torch import nn
from torch.utils.data import TensorDataset

from common import Config, UserError, dataset_task, fit

MASKS = torch.zeros(32, 16, 16, dtype=torch.long)
MASKS[:, 2:6, 2:6], MASKS[::8, 10:14, 10:14] = 1, 2
IMAGES = MASKS[:, None] + 0.2 * torch.randn(
    32, 1, 16, 16, generator=torch.Generator().manual_seed(0)
)


def outputs_of(model, batch):
    return {"logits": model(batch[0]), "masks": batch[1]}


def dice(outputs):
    p = outputs["logits"].softmax(1)
    y = nn.functional.one_hot(outputs["masks"], 3).permute(0, 3, 1, 2)
    overlap = (2 * (p * y).sum((0, 2, 3)) + 1) / ((p + y).sum((0, 2, 3)) + 1)
    return nn.functional.cross_entropy(outputs["logits"], outputs["masks"]) + 1 - overlap.mean()


def train(output, loss, norm=nn.Identity, fields=None, **settings):
    def build(config):
        model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), norm(4), nn.SiLU(), nn.Conv2d(4, 3, 1))
        data = TensorDataset(IMAGES, MASKS)
        return dataset_task(config, model, data, loss, val=data, **fields or {})

    settings = {"steps": 6, "batch_size": 8, "optimizer": "sgd", "lr": 0.3} | settings
    return fit(Config(output=str(output), **settings), build)


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm2d])
def test_dice_over_the_batch_is_refused_as_a_plain_loss(run, norm):
    with pytest.raises(UserError, match="batch_loss"):
        train(run, lambda model, batch: dice(outputs_of(model, batch)), norm)


def test_as_a_batch_loss_it_is_the_same_at_any_micro_batch_size(tmp_path):
    whole, parts = (
        train(
            tmp_path / f"by{size}", outputs_of, fields={"batch_loss": dice}, micro_batch_size=size
        )
        for size in (8, 3)
    )
    assert distance(weights(whole), weights(parts)) < 1e-6
    assert read(whole, "results.json") == pytest.approx(read(parts, "results.json"), abs=1e-6)


@pytest.mark.parametrize("name", ["data.pt", "folder/a/1.pt"])
def test_other_data_of_the_same_length_is_no_resume(tmp_path, run, name):
    def cross_entropy(model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    for place, content in (("first", "abc"), ("moved", "abc"), ("other", "abd")):
        (file := tmp_path / place / name).parent.mkdir(parents=True)
        file.write_text(content)
    first, moved, other = (tmp_path / p / name.split("/")[0] for p in ("first", "moved", "other"))
    train(run, cross_entropy, data=str(first), stop_at=3)
    train(run, cross_entropy, data=str(moved))
    with pytest.raises(UserError, match="the source data differs"):
        train(run, cross_entropy, data=str(other))
