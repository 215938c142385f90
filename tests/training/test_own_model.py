"""One's own model gets the same loss at any micro-batch size, or does not start."""

import pytest
import torch
from harness import distance, exported, history
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from common import Config, UserError, dataset_task, fit
from common.core.errors import LockstepError

X = torch.randn(24, 3, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(X, (X[:, 0] > 0).long())
CLASS_WEIGHTS = torch.tensor([1.0, 9.0])


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def weighted(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], weight=CLASS_WEIGHTS)


def trained(run, loss=cross_entropy, model=lambda: nn.Linear(3, 2), data=DATA, size=None, **fields):
    settings = dict(steps=4, batch_size=8, optimizer="sgd", lr=0.1, log_every=1)
    config = Config(output=str(run), micro_batch_size=size, **settings)
    return fit(config, lambda config: dataset_task(config, model(), data, loss, **fields))


def test_a_class_weighted_mean_is_refused_and_the_advice_gives_one_loss_at_any_size(run, tmp_path):
    with pytest.raises(UserError, match="give `weight`"):
        trained(run, weighted)
    whole, cut = (
        trained(tmp_path / str(n), weighted, size=n, weight=lambda b: CLASS_WEIGHTS[b[1]].sum())
        for n in (8, 3)
    )
    assert distance(exported(whole), exported(cut)) < 1e-6


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda model, batch: model(batch[0]).square().sum(), "must be a mean"),
        (lambda model, batch: model(batch[0]).mean(0).square().sum(), "batch_loss"),
        (lambda model, batch: None, "gave no loss"),
        (lambda model, batch: cross_entropy(model, batch).item(), "has no gradient"),
    ],
)
def test_a_loss_that_cannot_be_right_is_refused(run, loss, message):
    with pytest.raises(UserError, match=message):
        trained(run, loss)


def test_a_constant_zero_stands_for_a_micro_batch_with_nothing_to_learn(tmp_path):
    def positives(model, batch, otherwise):
        x = batch[0][batch[1] == 1]
        return model(x).square().sum() / len(batch[0]) if len(x) else otherwise(model)

    constant = trained(tmp_path / "a", lambda m, b: positives(m, b, lambda _: 0), size=1)
    linked = trained(tmp_path / "b", lambda m, b: positives(m, b, lambda m: 0 * m.bias.sum()))
    assert distance(exported(constant), exported(linked)) < 1e-6


def test_labels_that_are_all_masked_are_refused(run):
    with pytest.raises(UserError, match="every label is masked"):
        trained(run, weight=lambda batch: 0)


def test_weights_in_half_precision_are_refused(run):
    with pytest.raises(UserError, match="rounds small updates away"):
        trained(run, model=lambda: nn.Linear(3, 2).bfloat16())


def test_a_lazy_layer_trains(run):
    assert exported(trained(run, model=lambda: nn.LazyLinear(2)))["weight"].shape == (2, 3)


@pytest.mark.parametrize("cut", [{"exact": True}, {"gradient_accumulation_steps": 4}])
def test_our_own_cut_leaves_batchnorm_two_examples(run, cut):
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2))
    config = Config(output=str(run), steps=2, batch_size=7, **cut)  # 2, 2, 2 and 1
    fit(config, lambda config: dataset_task(config, model, DATA, cross_entropy))
    assert history(run)[-1]["train/skipped_steps"] == 0


def test_a_size_that_leaves_batchnorm_one_example_is_named(run):
    with pytest.raises(UserError, match="micro-batch of one example"):
        trained(run, model=lambda: nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2)), size=7)


def test_validation_in_which_nothing_counts_is_named(run):
    val = TensorDataset(X[:3], torch.full((3,), -100))
    with pytest.raises(LockstepError, match="every label is masked"):
        trained(run, val=val, weight=lambda batch: (batch[1] >= 0).sum())


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_a_ctc_models_loss_is_the_same_at_any_size(tmp_path, reduction):
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    def model():
        sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=1, vocab_size=5)
        front = dict(conv_dim=(8,), conv_kernel=(8,), conv_stride=(8,), intermediate_size=16)
        config = Wav2Vec2Config(**sizes, **front, ctc_loss_reduction=reduction)
        network = Wav2Vec2ForCTC(config).eval()
        network.train = lambda mode=True: network  # without dropout and masking
        return network

    waves = torch.randn(8, 160, generator=torch.Generator().manual_seed(0))
    labels = [torch.tensor([1, 2, 3][: 1 + n % 3] + [-100] * (2 - n % 3)) for n in range(8)]
    data = [{"input_values": wave, "labels": own} for wave, own in zip(waves, labels, strict=True)]
    whole, cut = (trained(tmp_path / str(n), None, model, data, n) for n in (8, 3))
    assert history(cut)[0]["train/loss"] == pytest.approx(history(whole)[0]["train/loss"], rel=1e-4)
