"""The step against plain PyTorch."""

import copy
from dataclasses import replace

import pytest
import torch
from harness import distance
from programs import toy

from common.core.batches import Examples, chunks, shuffled_batch
from common.distributed.processes import Processes
from common.training.learner import Learner
from common.training.loader import LocalBatches
from common.training.step import train_step


@pytest.fixture(autouse=True)
def double_precision():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def make():
    made = []

    def make_learner(size, scaler=None, change=lambda task: task, **settings):
        config = toy.Settings(schedule="constant", **settings)
        torch.manual_seed(0)
        task, processes = change(toy.build(config)), Processes(config)
        made.append(processes)
        processes.accelerator.scaler = scaler
        return Learner(config, task, processes), LocalBatches(task, config, size, processes)

    yield make_learner
    for processes in made:
        processes.watchdog.close()


def whole_batch(task, step):
    return task.load(Examples(shuffled_batch(23, 11, 0, step), range(11), step, 0))


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("size", [1, 2, 4, 10, 11])
@pytest.mark.parametrize("loss", ["tokens", "coupled"])
def test_any_micro_batch_size_trains_like_a_plain_full_batch_loop(make, loss, size, exact):
    learner, shares = make(size, loss=loss, noisy=False, clip_norm=0.5, exact=exact)
    plain = copy.deepcopy(learner.task.model)
    optimizer = torch.optim.SGD(plain.parameters(), 0.05, momentum=0.9, weight_decay=0.01)
    for step in range(1, 6):
        batch = whole_batch(learner.task, step)
        if loss == "tokens":
            value = toy.token_errors(plain, batch).sum() / batch["mask"].sum()
        else:
            outputs = toy.embed(plain, batch)
            value = toy.contrast(plain, outputs)
        optimizer.zero_grad()
        value.backward()
        norm = torch.nn.utils.get_total_norm(
            [p.grad for p in plain.parameters() if p.grad is not None]
        )
        for parameter in plain.parameters():
            if parameter.grad is not None:
                parameter.grad *= min(1, 0.5 / norm)
        optimizer.step()
        if loss == "coupled":
            plain.queue = torch.cat([outputs["z"].detach(), plain.queue])[:16]

        result = train_step(learner, shares[step])
        assert result.losses["loss"] == pytest.approx(value.item(), abs=1e-12)
        assert result.gradient_norm == pytest.approx(norm.item(), abs=1e-12)
        assert distance(learner.task.model.state_dict(), plain.state_dict()) < 1e-12


@pytest.mark.parametrize("loss", ["tokens", "coupled"])
def test_running_statistics_move_once_by_the_mean_over_micro_batches(make, loss):
    learner, shares = make(4, loss=loss)
    model = learner.task.model
    hidden = model.first(whole_batch(learner.task, 1)["x"]).detach()
    parts = [hidden[run.start : run.stop].flatten(0, 1) for run in chunks(11, 4)]
    variance = sum(part.var(0) * len(part) for part in parts) / (11 * 30)
    train_step(learner, shares[1])
    assert torch.allclose(model.norm.running_mean, 0.1 * hidden.mean((0, 1)), atol=1e-14)
    assert torch.allclose(model.norm.running_var, 0.9 + 0.1 * variance, atol=1e-14)
    assert model.norm.num_batches_tracked == 1


def test_noise_differs_between_micro_batches_and_steps(make):
    drawn = []

    def noting(task):
        def forward(model, batch, step):
            drawn.append(torch.rand(()).item())
            return task.forward(model, batch, step)

        return replace(task, forward=forward)

    learner, shares = make(4, change=noting)
    for step in (1, 2):
        train_step(learner, shares[step])
    assert len(set(drawn)) == 6


@pytest.mark.parametrize(("size", "passes"), [(11, 1), (4, 6)])
def test_a_lone_micro_batch_is_not_replayed(make, size, passes):
    learner, shares = make(size, loss="coupled")
    calls = []
    learner.task.model.register_forward_hook(lambda *_: calls.append(1))
    train_step(learner, shares[1])
    assert len(calls) == passes


@pytest.mark.parametrize(
    ("loss", "fault"), [("tokens", "nan"), ("tokens", "nan-gradient"), ("coupled", "nan")]
)
def test_an_update_that_is_not_finite_changes_nothing(make, loss, fault):
    learner, shares = make(4, loss=loss, fault=f"forward:{fault}", fault_steps=(2,), ema=0.9)
    train_step(learner, shares[1])
    before = copy.deepcopy(learner.state())
    assert train_step(learner, shares[2]).skipped
    after = learner.state()
    for part in ("model", "average"):
        assert distance(after[part], before[part]) == 0
    torch.testing.assert_close(*(s["optimizer"]["optimizer"]["state"] for s in (after, before)))
    assert not train_step(learner, shares[3]).skipped


@pytest.mark.parametrize("loss", ["tokens", "coupled"])
def test_loss_scaling_backs_off_and_then_gives_the_unscaled_update(make, loss):
    torch.set_default_dtype(torch.float32)

    def in_half_precision(task):
        task.model.first.register_forward_hook(lambda _, __, output: output.half().float())
        return task

    scaler = torch.GradScaler("cpu", init_scale=2.0**30)
    scaled, shares = make(4, scaler, in_half_precision, loss=loss)
    plain, _ = make(4, None, in_half_precision, loss=loss)
    overflows = 0
    while (result := train_step(scaled, shares[1])).skipped and overflows < 30:
        overflows += 1
    expected = train_step(plain, shares[1])
    assert 0 < overflows < 30
    assert scaler.get_scale() == 2.0 ** (30 - overflows)
    assert result.gradient_norm == pytest.approx(expected.gradient_norm, rel=1e-2)
    assert distance(scaled.state()["model"], plain.state()["model"]) < 1e-4
    assert scaled.state()["optimizer"]["scaler"]["scale"] == scaler.get_scale()


def test_layer_decay_scales_each_layer_through_the_schedule(make):
    def layered(task):
        return replace(task, layers=[task.model.first, task.model.norm, task.model.last])

    learner, shares = make(11, change=layered, layer_decay=0.5, warmup_steps=4, warmup_lr=0.01)
    model = learner.task.model
    for step, rate in ((1, 0.01), (3, 0.03), (9, 0.05)):
        train_step(learner, shares[step])
        rates = {
            p: group["lr"] for group in learner.optimizer.param_groups for p in group["params"]
        }
        found = [rates[layer.weight] for layer in (model.first, model.norm, model.last)]
        assert found == pytest.approx([rate / 4, rate / 2, rate])
