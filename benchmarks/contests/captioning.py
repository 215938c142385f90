"""Captioning 5 s clips with frozen whisper-tiny and distilgpt2, against Hugging Face Trainer.

The Trainer gets the same parts, with spectrograms made beforehand and padded to Whisper's 30 s.
No clip comes twice, so Lockstep gains nothing from remembering what its encoder heard.
"""

import csv
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common import Examples
from common.core.devices import default_device
from contests.timing import (
    Clock,
    Row,
    alone,
    interleaved,
    recipe_task,
    require_same,
    row,
    timed_fit,
)

PEER = "Hugging Face Trainer"
PARTS = "--encoder", "openai/whisper-tiny", "--decoder", "distilbert/distilgpt2"
CAPTION, BATCH, RATE = "a steady hiss goes on while nothing else can be heard nearby", 8, 16_000


def clock() -> Clock:
    return Clock(1, 3) if default_device().type == "cpu" else Clock(5, 40)


def captioning_task(count: int, seconds: int) -> tuple[Any, Any, np.ndarray]:
    waves = np.random.default_rng(0).uniform(-0.1, 0.1, (count, seconds * RATE))
    Path("clips").mkdir()
    for number, wave in enumerate(waves):
        soundfile.write(f"clips/{number:04d}.wav", wave, RATE, "FLOAT")
    with Path("clips/metadata.csv").open("w") as file:
        rows = [(f"{number:04d}.wav", CAPTION) for number in range(count)]
        csv.writer(file).writerows([("file_name", "caption"), *rows])
    flags = (
        "--preset",
        "small",
        "--data",
        "clips",
        "--val-fraction",
        0,
        "--batch-size",
        BATCH,
        *PARTS,
    )
    return *recipe_task("captioning", *flags), waves


class PlainCaptioner(nn.Module):
    """Whisper's own forward pass, the recipe's bridge, and the language model's own."""

    def __init__(self, parts: Any, timer: Clock) -> None:
        super().__init__()
        self.whisper, self.bridge = parts.encoder.network, parts.bridge
        self.gpt, self.stride = parts.decoder.network, parts.stride
        self.timer, self.step = timer, 0

    def forward(self, features: Tensor, tokens: Tensor, labels: Tensor, seconds: Tensor) -> Any:
        self.step += 1
        self.timer.begin(self.step)
        with torch.no_grad():
            frames = self.whisper.eval()(features).last_hidden_state[:, : 50 * int(seconds[0])]
        stretches = frames.unflatten(1, (-1, self.stride))
        sound = torch.cat([pooled(frames[:, None]), pooled(stretches)], 1)
        inputs = torch.cat([self.bridge(sound), self.gpt.get_input_embeddings()(tokens)], 1)
        logits = self.gpt.eval()(inputs_embeds=inputs).logits[:, -tokens.shape[1] :]
        return {
            "loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.1)
        }


def pooled(frames: Tensor) -> Tensor:
    return torch.cat([frames.mean(2), (frames * (4 * frames).softmax(2)).sum(2)], 2)


def plain_examples(task: Any, waves: np.ndarray) -> list[dict[str, Tensor]]:
    text = task.load(Examples([0], range(1), 1, 0))
    features = task.model.encoder.extractor(list(waves), sampling_rate=RATE, return_tensors="pt")
    same = {"tokens": text["tokens"][0], "labels": text["targets"][0]}
    same["seconds"] = torch.tensor(waves.shape[1] // RATE)
    return [{"features": one, **same} for one in features["input_features"]]


def tokens_a_second(is_ours: bool) -> float:
    from transformers import Trainer, TrainingArguments

    timer = clock()
    config, task, waves = captioning_task(BATCH * timer.steps, 5)
    if is_ours:
        timed_fit(config, task, timer)
    else:
        arguments = TrainingArguments(
            per_device_train_batch_size=BATCH,
            max_steps=timer.steps,
            learning_rate=config.lr,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=default_device().type == "cpu",
        )
        examples: Any = plain_examples(task, waves)
        Trainer(PlainCaptioner(task.model, timer), arguments, train_dataset=examples).train()
    return (
        BATCH
        * task.objective.weight(task.load(Examples([0], range(1), 1, 0)))
        * timer.steps_a_second
    )


def check() -> None:
    """On a clip of 30 s, where there is no padding for Whisper to attend to."""
    _, task, waves = captioning_task(1, 30)
    batch, (example,) = task.load(Examples([0], range(1), 1, 0)), plain_examples(task, waves)
    ours = task.forward(task.model.eval(), batch, 1)["loss"] / task.objective.weight(batch)
    theirs = PlainCaptioner(task.model, clock())(**{n: t[None] for n, t in example.items()})
    require_same("the caption loss", ours.item(), theirs["loss"].item())


def run(repeats: int) -> list[Row]:
    alone(check)
    sides = {"Lockstep": partial(tokens_a_second, True), PEER: partial(tokens_a_second, False)}
    return [row("Captioning, 5 s clips", PEER, interleaved(sides, repeats), "tokens/s", 2)]
