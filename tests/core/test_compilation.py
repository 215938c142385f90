"""Every path of `auto` compiles as one graph, and is not compiled again at each batch."""

import shutil

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from harness import distance, launch_many, train, weights
from torch import nn

from common import Config, Task, fit

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

STEPS = "--steps 8 --batch-size 8 --log-every 8"
FINE_TUNED = "--no-freeze-backbone --views 0"
PATHS = {
    "probe on photographs": ("classifier", "photos", ""),
    "fine-tuning on photographs": ("classifier", "photos", FINE_TUNED),
    "two backbones": ("classifier", "photos", f"{FINE_TUNED} --second-backbone {{siglip}}"),
    "normal photographs": ("classifier", "normal", "--labels normal"),
    "probe on sounds": ("classifier", "recordings", ""),
    "fine-tuning on sounds": ("classifier", "recordings", FINE_TUNED),
    "probe on series": ("classifier", "series", ""),
    "ensemble on series": ("classifier", "series", "--network blend --width 4"),
    "retrieval": ("retrieval", "photos", "--per-class 2"),
    "fine-tuned retrieval": ("retrieval", "photos", f"{FINE_TUNED} --per-class 2"),
    "retrieval of sounds": ("retrieval", "recordings", "--per-class 2"),
    "retrieval of series": ("retrieval", "series", "--per-class 2"),
    "moco": ("moco", "photos", "--actors 0"),
    "captions of sounds": ("captioning", "sounds", "--sentence-model none"),
    "vae": ("vae", "recordings", "--channels 8 --word-judge off --speaker-judge off"),
}
MAX_GRAPHS = 3
"""Batches of sounds come in a few lengths. The second makes that axis dynamic."""


@pytest.fixture
def normal(photos, tmp_path):
    (folder := tmp_path / "normal").mkdir()
    for number, file in enumerate(photos.rglob("*.png")):
        shutil.copy(file, folder / f"{number}.png")
    return folder


@pytest.fixture
def series(tmp_path):
    y = np.arange(48) % 4
    x = np.random.default_rng(0).normal(size=(48, 30)) + y[:, None]
    np.savez(tmp_path / "series.npz", x=x, y=y)
    return tmp_path / "series.npz"


@pytest.mark.parametrize("path", PATHS)
def test_a_path_of_auto_is_one_graph(path, toys, tiny_model, run, request, monkeypatch):
    graphs = []

    def compiled(self, model, **_):
        return torch.compile(model, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)

    torch.compiler.reset()
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "eager")
    monkeypatch.setattr(Accelerator, "prepare_model", compiled)
    recipe, data, flags = PATHS[path]
    flags = flags.format(siglip=tiny_model("siglip"))
    train(recipe, run, "--data", request.getfixturevalue(data), STEPS, flags)
    assert 1 <= len(graphs) <= (MAX_GRAPHS if data in ("recordings", "sounds") else 1)


@pytest.fixture
def fine_tuning(photos, tiny_model):
    flags = f"--data {photos} --backbone {tiny_model('dinov2')} {FINE_TUNED}"
    return f"{flags} --steps 3 --batch-size 4 --val-fraction 0.2 --optimizer sgd --lr 0.01"


def test_fine_tuning_compiles_by_regions(tmp_path, fine_tuning):
    jobs = [(name, tmp_path / name, fine_tuning, False) for name in ("classifier", "retrieval")]
    how = "cpu.yaml", "--dynamo_backend eager --dynamo_use_regional_compilation"
    assert "TRACED GRAPH" in launch_many(1, jobs, tmp_path, *how, TORCH_LOGS="graph_code")


def test_inductor_fine_tunes_to_the_same_weights(tmp_path, fine_tuning):
    jobs = [("classifier", tmp_path / "compiled", fine_tuning, False)]
    cache = tmp_path / "inductor"
    launch_many(
        1, jobs, tmp_path, "cpu.yaml", "--dynamo_backend inductor", TORCHINDUCTOR_CACHE_DIR=cache
    )
    assert list(cache.rglob("*.so"))
    eager = train("classifier", tmp_path / "eager", fine_tuning)
    assert distance(weights(tmp_path / "compiled"), weights(eager)) < 1e-4


class LikeACudaGraph(torch.autograd.Function):
    """`x @ weight`, whose gradient always lies in the same memory, which a new pass spoils."""

    memory = torch.zeros(3)

    @staticmethod
    def forward(context, x, weight):
        LikeACudaGraph.memory.data.fill_(7)
        context.x = x
        return x @ weight

    @staticmethod
    def backward(context, gradient):
        return None, LikeACudaGraph.memory.copy_(gradient @ context.x).detach()


def test_accumulated_gradients_survive_the_replay_of_a_cuda_graph(tmp_path, monkeypatch):
    x = torch.arange(24.0).view(8, 3) / 24

    def trained(name, product):
        def build(config):
            model = nn.ParameterList([torch.ones(3)])
            return Task(
                model=model,
                train_size=8,
                load=lambda examples: x[list(examples.indices)],
                forward=lambda _, batch, step: {"loss": product(batch, model[0]).square().sum()},
                reduction="sum",
            )

        flags = dict(steps=2, batch_size=8, micro_batch_size=2, optimizer="sgd", lr=0.1)
        return weights(fit(Config(**flags, output=str(tmp_path / name)), build))

    monkeypatch.setattr("common.training.fit.check_loss", lambda *_: None)
    plain = trained("plain", torch.matmul)
    assert distance(trained("unguarded", LikeACudaGraph.apply), plain) > 0.01
    monkeypatch.setattr("common.training.learner.replays_cuda_graphs", lambda: True)
    assert distance(trained("guarded", LikeACudaGraph.apply), plain) < 1e-6
