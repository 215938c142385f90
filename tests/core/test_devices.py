"""What a CPU can show of the path that a GPU takes.

A tensor on the meta device has no values. So whatever would make the host wait for a GPU raises
there, as does mixing it with a CPU tensor.
"""

import copy
import json
import re
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32
from harness import (
    LIGHTER,
    TINY_VAE,
    TOY,
    build,
    distance,
    launch_many,
    read,
    train,
    weights,
    words,
)
from programs import toy
from torch.utils._python_dispatch import TorchDispatchMode

from common import Evaluator, Examples
from common.cli.catalogue import load_recipe
from common.core.devices import Deferred, DeviceTransfer
from common.core.randomness import generator
from common.core.shipped import recipe_files
from common.distributed.processes import Processes
from common.methods.retrieval import losses as metric_losses
from common.methods.retrieval import losses as pairs
from common.methods.vae.layers import instance_norm
from common.models import masked
from common.training.learner import Learner
from common.training.loader import LocalBatches
from common.training.step import train_step
from common.vision.augmentation import Augmentation

META = torch.device("meta")
EXAMPLES = Examples(list(range(8)), range(8), 1, 0)


def first_batch(task, **changes):
    if task.rounds:  # the recipe's own load needs running actors
        views = torch.from_numpy(np.stack(task.rounds.peek(range(8))))
        return {"query": views[:, 0], "key": views[:, 1], "key_index": torch.arange(8)}
    return task.load(replace(EXAMPLES, **changes))


def losses_of(task, model, batch):
    outputs = task.forward(model, batch, 1)
    return task.batch_loss(outputs, 1) if task.batch_loss else outputs


@pytest.fixture(scope="module", params=recipe_files())
def task(request):
    return build(request.param, LIGHTER.get(request.param, TINY_VAE), "--batch-size 8")


@pytest.mark.slow
def test_losses_are_in_fp32_under_bf16(task, monkeypatch):
    model = task.model
    halved = torch.autocast("cpu", torch.bfloat16)(model.forward)  # as Accelerate wraps it
    monkeypatch.setattr(model, "forward", convert_outputs_to_fp32(halved))
    losses = losses_of(task, model, first_batch(task))
    assert {loss.dtype for loss in losses.values() if loss.is_floating_point()} == {torch.float32}
    losses["loss"].backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)
    model.zero_grad()


@pytest.mark.slow
def test_a_step_number_or_loss_weight_causes_no_recompiling(task):
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(task.model, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    batch = first_batch(task)
    for step in (1, 2, 100):
        task.forward(compiled, batch, step)
    assert len(graphs) == 1


@pytest.mark.parametrize("name", ["classifier", "captioning"])
def test_under_compilation_batches_have_few_lengths_and_the_same_loss(name, monkeypatch):
    lengths, losses = {}, {}
    for backend in ("no", "inductor"):
        monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", backend)
        torch.manual_seed(0)
        task = build(name, LIGHTER[name], "--dropout 0" * (name == "captioning"))
        batches = [first_batch(task, indices=range(at, at + 8), step=at) for at in range(0, 96, 8)]
        lengths[backend] = {batch.get("inputs", batch)["mask"].shape[1] for batch in batches}
        losses[backend] = [losses_of(task, task.model, batch)["loss"] for batch in batches[:4]]
    assert len(lengths["inductor"]) <= 3 < len(lengths["no"])
    torch.testing.assert_close(losses["inductor"], losses["no"], rtol=1e-5, atol=0)


def test_forward_and_backward_never_read_the_device(task, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # meta has none
    batch = DeviceTransfer(META)(first_batch(task, may_defer=True))
    losses = losses_of(task, task.model.to(META), batch)
    losses["loss"].backward()
    assert {loss.device for loss in losses.values()} == {META}


@pytest.mark.parametrize("encoder", ["whisper", "ast"])
def test_a_pretrained_audio_encoder_never_reads_the_device(tiny_model, sounds, encoder):
    task = build("captioning", "--data", sounds, "--spec-augment 1 --encoder", tiny_model(encoder))
    task.forward(task.model.to(META), DeviceTransfer(META)(first_batch(task)), 1)["loss"].backward()


@pytest.mark.parametrize("name", ["npair", "angular", "triplet", "contrastive", "multi_similarity"])
def test_a_metric_loss_is_the_same_without_reading_its_labels(name, monkeypatch):
    loss, labels = getattr(metric_losses, name), torch.tensor([0, 1, 0, 2, 1, 0, 3, 3])
    loss(torch.empty(8, 5, device=META, requires_grad=True), labels.to(META)).backward()
    z = torch.randn(8, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda z: loss(z, labels), z)
    listed = loss(z, labels)
    monkeypatch.setattr(pairs, "is_free_to_read", lambda _: False)
    assert loss(z, labels).item() == pytest.approx(listed.item(), abs=1e-12)
    assert torch.autograd.gradcheck(lambda z: loss(z, labels), z)


def test_masked_norm_is_the_same_without_reading_its_mask(monkeypatch):
    x, mask = torch.randn(3, 4, 2, 6).double(), torch.arange(6) < torch.tensor([[6], [2], [3]])
    picking = masked.MaskedNorm(4).double()
    torch.nn.init.normal_(picking.weight), torch.nn.init.normal_(picking.bias)
    weighing, expected = copy.deepcopy(picking), picking(x, mask)
    monkeypatch.setattr(masked, "is_free_to_read", lambda _: False)
    torch.testing.assert_close(weighing(x, mask), expected)
    torch.testing.assert_close(weighing.state_dict(), picking.state_dict())


def test_instance_norms_written_out_gradient_is_torchs():
    x, pull = torch.randn(2, 2, 7, 3, dtype=torch.float64, requires_grad=True)
    theirs = torch.nn.functional.instance_norm(x.transpose(1, 2)).transpose(1, 2)
    ours = instance_norm(x)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, pull) for y in (ours, theirs)))


def test_views_made_on_the_device_are_the_same_views():
    augment = Augmentation(24, 0.4, 0.5, 1, 0.4, 0.2, 0.5)
    images = np.random.default_rng(0).integers(0, 256, (9, 32, 32, 3), dtype=np.uint8)
    views, deferred = (
        augment(images, [generator(0, "", at) for at in range(9)], defer) for defer in (False, True)
    )
    assert isinstance(deferred, Deferred)
    assert deferred.to(torch.device("cpu")).equal(views)
    assert DeviceTransfer(META)({"views": deferred})["views"].shape == views.shape


@pytest.mark.parametrize("loss", ["tokens", "coupled"])
def test_the_engine_reads_the_device_twice_a_step(loss, monkeypatch):
    """Once for the losses and once for the finite check, however many micro-batches there are."""
    reads, tolist = [], torch.Tensor.tolist

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            if function is torch.ops.aten._local_scalar_dense.default:
                reads.append(arguments[0].dtype)
            return function(*arguments, **options or {})

    config = toy.Settings(loss=loss, clip_norm=0.1, ema=0.9, optimizer="adamw", momentum=0)
    task, processes = toy.build(config), Processes(config)
    learner, share = Learner(config, task, processes), LocalBatches(task, config, 3, processes)[1]
    monkeypatch.setattr(torch.Tensor, "tolist", lambda t: reads.append("list") or tolist(t))
    with Counting():
        train_step(learner, share)
    processes.watchdog.close()
    assert [read for read in reads if read != torch.bool] == ["list", "list"]  # the toy branches


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_compiled_run_resumes_without_compiling(run, tmp_path):
    flags = f"{TINY_VAE} --optimizer sgd --lr 0.01 --warmup-steps 0 --val-fraction 0"
    jobs = [("vae", run, f"{flags} --stop-at 3", False)]
    how = "cpu.yaml", "--dynamo_backend eager"
    output = launch_many(1, jobs, tmp_path, *how, TORCH_LOGS="recompiles,graph_code")
    assert "TRACED GRAPH" in output
    assert "Recompiling" not in output
    resumed, plain = train("vae", run, flags), train("vae", tmp_path / "plain", flags)
    assert distance(weights(resumed), weights(plain)) < 1e-5


@pytest.mark.parametrize("name", ["classifier", "retrieval"])
def test_a_frozen_encoder_sees_each_image_once_unless_it_is_augmented(name, pictures):
    flags = "--data", pictures, "--freeze-backbone --width 4 --min-crop 1 --jitter 0"
    passes, losses = {}, {}
    for warp in (0, 1e-9):  # the second is augmentation, though it moves no pixel
        torch.manual_seed(0)
        task, passes[warp] = build(name, *flags, "--warp", warp), []
        stages = task.model.encoder.stages
        stages.register_forward_hook(lambda _, x, __, seen=passes[warp]: seen.append(len(x[0])))
        if task.data.prepare:
            task.data.prepare(Evaluator(torch.device("cpu"), 0))
        losses[warp] = [losses_of(task, task.model, first_batch(task))["loss"] for _ in range(3)]
    assert task.train_size <= sum(passes[0]) < task.train_size + 4  # the last batch is filled up
    assert sum(passes[1e-9]) == 24
    assert losses[0][0].equal(losses[0][2])
    torch.testing.assert_close(losses[0], losses[1e-9])


def test_a_profile_has_every_phase_and_changes_nothing(run, tmp_path, capsys):
    train(TOY, run, "--profile --loss coupled --micro-batch-size 4")
    shares = dict(re.findall(r"^  (\w+) +[\d.]+ ms +(\d+)%", capsys.readouterr().err, re.MULTILINE))
    assert list(shares) == ["data", "forward", "backward", "sync", "optimizer"]
    assert sum(map(int, shares.values())) == pytest.approx(100, abs=3)
    events = [
        e["name"] for e in json.loads((run / "profile/trace.json").read_text())["traceEvents"]
    ]
    assert events.count("optimizer") == 5
    assert {"aten::linear", *shares} <= set(events)
    plain = train(TOY, tmp_path / "plain", "--loss coupled --micro-batch-size 4")
    assert read(run, "results.json") == read(plain, "results.json")
    assert not load_recipe(str(TOY))[0].parse(words("--config", run / "config.yaml")).profile


def test_a_run_too_short_for_a_warm_up_is_profiled_too(run, capsys):
    train(TOY, run, "--profile --steps 2")
    assert "(steps 1 to 2, process 0)" in capsys.readouterr().err
