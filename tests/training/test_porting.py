"""Existing PyTorch code in a task, compared with the plain loop that it comes from."""

import random
from copy import deepcopy

import datasets
import numpy as np
import pytest
import torch
from harness import assert_identical, distance, history, read, weights
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler

import common
from common import Config, DatasetLoader, Examples, Task, Turn, UserError, dataset_task, fit
from common.core.batches import shuffled_batch
from common.training.optimizers import learning_rate, make_optimizer

X = torch.linspace(-1, 1, 48).view(24, 2)
ROWS = [(x, x.sum().sin()[None]) for x in X]


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        x, y = ROWS[index]
        return x + torch.randn(2) + float(np.random.normal()) + random.random(), y


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))


def mse(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def settings(run, **changes):
    return Config(**{"steps": 12, "batch_size": 6, "lr": 0.05, "output": str(run), **changes})


def test_an_examples_noise_follows_its_place_in_the_batch_and_nothing_else():
    load = DatasetLoader(Noisy())
    whole, _ = load(Examples([3, 3, 5], range(3), 1, 0))
    assert torch.equal(load(Examples([3, 5], range(1, 3), 1, 0))[0], whole[1:])
    assert not torch.equal(whole[0], whole[1])
    assert not torch.equal(load(Examples([3, 3, 5], range(3), 2, 0))[0], whole)


@pytest.mark.parametrize("change", [{"micro_batch_size": 4}, {"workers": 2}])
def test_micro_batches_and_workers_change_no_random_transform(tmp_path, change):
    def build(config):
        return dataset_task(config, network(), Noisy(), mse, val=Noisy())

    first = fit(settings(tmp_path / "a", optimizer="sgd"), build)
    second = fit(settings(tmp_path / "b", optimizer="sgd", **change), build)
    assert distance(weights(first), weights(second)) < 1e-6
    assert history(second)[-1]["val/loss"] == pytest.approx(history(first)[-1]["val/loss"], 1e-5)


def test_an_unformatted_dataset_of_lists_is_collated_into_tensors():
    load = DatasetLoader(datasets.Dataset.from_dict({"x": [[1, 2, 3], [4, 5, 6]]}))
    assert load(Examples([1, 0], range(2), 1, 0))["x"].tolist() == [[4, 5, 6], [1, 2, 3]]


def test_a_stream_is_refused_with_the_reason():
    with pytest.raises(UserError, match="cannot be read by index"):
        DatasetLoader(datasets.Dataset.from_dict({"x": [1]}).to_iterable_dataset())


def grouped_adam(model):
    groups = [{"params": model[0].parameters(), "lr": 0.01}, {"params": model[2].parameters()}]
    return torch.optim.Adam(groups, 0.05)


SCHEDULERS = {
    "one cycle": lambda own, steps: lr_scheduler.OneCycleLR(own, [0.02, 0.1], total_steps=steps),
    "recursive": lambda own, steps: lr_scheduler.CosineAnnealingLR(own, steps),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_an_optimizer_and_scheduler_of_ones_own_match_a_plain_loop_across_a_pause(run, name):
    def build(config):
        own = {"optimizer": grouped_adam, "scheduler": SCHEDULERS[name]}
        return dataset_task(config, network(), ROWS, mse, **own)

    fit(settings(run, stop_at=5, log_every=1), build)
    fit(settings(run, log_every=1), build)

    model, rates = network(), []
    optimizer = grouped_adam(model)
    scheduler = SCHEDULERS[name](optimizer, 12)
    for step in range(1, 13):
        batch = torch.utils.data.default_collate([ROWS[i] for i in shuffled_batch(24, 6, 0, step)])
        optimizer.zero_grad()
        mse(model, batch).backward()
        optimizer.step()
        rates.append(scheduler.get_last_lr()[1])
        scheduler.step()
    assert distance(weights(run), model.state_dict()) < 1e-5
    assert [row["train/lr"] for row in history(run)] == pytest.approx(rates)


def test_an_optimizer_over_weights_that_no_checkpoint_would_hold_is_refused(run):
    def stray(model):
        return torch.optim.SGD([*model.parameters(), nn.Parameter(torch.ones(1))], 0.1)

    with pytest.raises(UserError, match="not in the module"):
        fit(settings(run), lambda c: dataset_task(c, network(), ROWS, mse, optimizer=stray))


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("linear", [0, 0.5, 1, 0.75, 0.5, 0.25]), ("wsd", [0, 0.5, 1, 1, 1, 0.5])],
)
def test_the_schedules_that_fall_in_a_line(schedule, rates):
    config = Config(steps=6, lr=1, warmup_steps=2, schedule=schedule, decay_fraction=0.5)
    assert [learning_rate(config, step) for step in range(1, 7)] == pytest.approx(rates)


def test_muon_takes_the_matrices_and_leaves_the_rest_to_adamw():
    ours = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4))
    theirs = deepcopy(ours)
    optimizers = [
        make_optimizer(Config(optimizer="muon", lr=0.1), ours, ()),
        torch.optim.Muon([theirs[1].weight], 0.1, 0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([theirs[0].weight, theirs[1].bias], 0.1, weight_decay=0),
    ]
    for _ in range(3):
        for model in (ours, theirs):
            model.zero_grad()
            model(torch.arange(5)).square().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    assert distance(ours.state_dict(), theirs.state_dict()) < 1e-3


def test_a_run_with_muon_resumes_bit_for_bit(tmp_path):
    def build(config):
        return dataset_task(config, network(), ROWS, mse)

    fit(settings(tmp_path / "a", optimizer="muon", stop_at=5), build)
    assert_identical(*(fit(settings(tmp_path / name, optimizer="muon"), build) for name in "ab"))


def players():
    return nn.ModuleDict({"critic": network(), "maker": nn.Linear(2, 2)})


def critic_loss(model, x, step):
    return {"loss": (model.critic(model.maker(x)) - model.critic(x)).mean()}


def maker_loss(model, x, step):
    return {"loss": -model.critic(model.maker(x)).mean()}


def in_turns(make=maker_loss):
    def build(config):
        model = players()
        turns = [
            Turn(name="critic", trains=model.critic, forward=critic_loss),
            Turn(name="maker", trains=model.maker, forward=make, every=2),
        ]
        load = {"train_size": len(X), "load": lambda examples: X[examples.indices]}
        return Task(model=model, turns=turns, reduction="mean", **load)

    return build


def test_turns_match_a_plain_loop_with_two_optimizers_across_a_pause(run):
    own = {"optimizer": "sgd", "momentum": 0.9, "schedule": "constant", "micro_batch_size": 4}
    fit(settings(run, stop_at=5, **own), in_turns())
    fit(settings(run, **own), in_turns())

    model = players()
    parts = [(critic_loss, model.critic, 1), (maker_loss, model.maker, 2)]
    optimizers = [torch.optim.SGD(part.parameters(), 0.05, 0.9) for _, part, _ in parts]
    for step in range(1, 13):
        for (loss, _, every), optimizer in zip(parts, optimizers, strict=True):
            if step % every == 0:
                optimizer.zero_grad()
                loss(model, X[shuffled_batch(24, 6, 0, step)], step)["loss"].backward()
                optimizer.step()
    assert distance(weights(run), model.state_dict()) < 1e-5
    assert {"train/critic_loss", "train/maker_loss"} <= history(run)[-1].keys()


def test_a_turn_that_runs_out_of_memory_does_not_repeat_the_one_before(tmp_path):
    def hungry(model, x, step):
        if len(x) > 3:
            raise torch.OutOfMemoryError
        return maker_loss(model, x, step)

    halved = fit(settings(tmp_path / "a", optimizer="sgd"), in_turns(hungry))
    whole = fit(settings(tmp_path / "b", optimizer="sgd"), in_turns())
    assert distance(weights(halved), weights(whole)) < 1e-6


def test_checkpoints_omit_a_frozen_majority_without_being_told(tmp_path):
    def build(config):
        model = network()
        model[0].requires_grad_(False)
        return dataset_task(config, model, ROWS, mse)

    fit(settings(tmp_path / "a", stop_at=5), build)
    assert_identical(*(fit(settings(tmp_path / name), build) for name in "ab"))
    assert weights(tmp_path / "a").keys() == {"2.weight", "2.bias"}


def test_a_models_own_loss_is_weighted_by_tokens(run, tiny_model):
    from transformers import AutoModelForCausalLM

    texts = [torch.arange(1, length) for length in (3, 12, 4, 9)]

    def collate(rows):
        labels = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
        return {"input_ids": labels.clamp(min=0), "labels": labels}

    def model():
        no_dropout = {"resid_pdrop": 0.0, "attn_pdrop": 0.0, "embd_pdrop": 0.0}
        return AutoModelForCausalLM.from_pretrained(tiny_model("gpt2"), **no_dropout)

    config = settings(run, steps=1, batch_size=4, micro_batch_size=1, optimizer="sgd", lr=1e-9)
    fit(config, lambda config: dataset_task(config, model(), texts, collate=collate, val=texts))
    expected = model()(**collate(texts)).loss.item()
    assert history(run)[0]["train/loss"] == pytest.approx(expected, abs=1e-5)
    assert read(run, "results.json")["val/loss"] == pytest.approx(expected, abs=1e-5)


def test_folders_of_images_and_sounds_come_as_data_sets(pictures, recordings):
    images = common.load_image_folder(Config(data=str(pictures), val_fraction=0.25), 12)
    assert (len(images.train), len(images.val)) == (90, 30)
    for index in (0, 29):
        pixels, label = images.val[index]
        assert pixels.shape == (3, 12, 12) and 0 <= pixels.min() < pixels.max() <= 1
        assert label == int(images.val.names[index].partition("/")[0])

    sounds = common.load_sound_folder(Config(data=str(recordings), val_fraction=0), 8000)
    wave, label = sounds.train[0]
    assert list(sounds.train.classes) == ["alto", "bass", "child"] and label == 0
    seconds = ((recordings / sounds.train.names[0]).stat().st_size - 44) / 32_000
    assert len(wave) == pytest.approx(8000 * seconds, abs=1)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffcafé, au lait\r\n\r\n007\r\n".encode()),
        ("a.csv", 'id;Text\n1;"café, au lait"\n2;007\n3;\n'.encode("cp1252")),
        ("a.csv", 'id,text,\n1,"café, au lait",\n2,007,\n'.encode()),
        ("a.tsv", "text\ncafé, au lait\n007\n".encode()),
        ("a.jsonl", '{"text": "café, au lait"}\n{"text": "007"}\n'.encode()),
    ],
)
def test_texts_are_read_from_lines_and_tables(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    data = common.load_texts(Config(data=str(tmp_path / name), val_fraction=0), list)
    assert data.train == ["café, au lait", "007"]


@pytest.mark.parametrize("texts", [["Hello there", "Good day"], ["One; two", "Three; four five"]])
def test_a_table_of_one_column_is_not_split_inside_its_sentences(tmp_path, texts):
    (tmp_path / "a.csv").write_text("\n".join(["text", *texts]))
    data = common.load_texts(Config(data=str(tmp_path / "a.csv"), val_fraction=0), list)
    assert data.train == texts
