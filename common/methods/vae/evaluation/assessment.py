"""A model's validation: the script's loss, how well it converts, and samples to listen to."""

import sys
from collections.abc import Callable
from typing import Any

from common.audio.speech.vocoders import GRIFFIN_LIM
from common.core.batches import TensorDict, chunks
from common.core.devices import batch_factor
from common.core.evaluation import Evaluator, Report
from common.core.randomness import generator
from common.core.samples import optional_samples
from common.methods.vae.architectures import BEST, architecture
from common.methods.vae.data.speech import Speech
from common.methods.vae.evaluation.classifiers import (
    conversion_metrics,
    conversion_samples,
    demo_samples,
)
from common.methods.vae.evaluation.judges import judged_metrics
from common.methods.vae.settings import ConversionSettings

Losses = Callable[[Any, Any, TensorDict, int], TensorDict]
"""(config, model, batch, step) -> the script's losses, as sums over frames."""
AFTER_ANNEALING = sys.maxsize


def assess(
    config: ConversionSettings, losses: Losses, model: Any, evaluator: Evaluator, speech: Speech
) -> Report:
    """Measure the loss at its final KL weight and how well conversion works, and make samples."""
    segments = architecture(config).segments(model, speech)
    if segments.prepare:
        segments.prepare(evaluator)

    def batch_sums(examples: range) -> dict[str, float]:
        batch = segments.load(examples, [generator(config.seed, "assess", i) for i in examples])
        batch = {name: tensor.to(evaluator.device) for name, tensor in batch.items()}
        sums = losses(config, model, batch, AFTER_ANNEALING) | {"frames": batch["mask"].sum()}
        return {name: value.item() for name, value in sums.items()}

    batches = chunks(len(segments), 16 * batch_factor(evaluator.device))
    parts = evaluator.map_batches(batch_sums, batches)
    frames = sum(part.pop("frames") for part in parts)
    means = {name: sum(part[name] for part in parts) / frames for name in parts[0]}
    converter = architecture(config).converter(model, BEST if speech[0].has_sound else GRIFFIN_LIM)
    conversions = conversion_metrics(converter, evaluator, speech, config.pairs)
    if config.data:
        samples = optional_samples(lambda: conversion_samples(converter, speech, config.seed))
    else:
        samples = optional_samples(lambda: demo_samples(converter))
    return Report(means, samples) | conversions


def judge(config: ConversionSettings, model: Any, evaluator: Evaluator, speech: Speech) -> Report:
    """Have pretrained models count word errors and compare voices."""
    converter = architecture(config).converter(model)
    judges = config.word_judge, config.speaker_judge
    return Report(judged_metrics(converter, evaluator, speech, config.pairs, *judges))
