"""One `paper` preset against a plain loop, for `gpu.py`. It writes result.json where it runs."""

import json
import shutil
import sys
from pathlib import Path
from statistics import median
from typing import Any

import torch
from accelerate import Accelerator
from filelock import FileLock

from common import Evaluator, Examples, Task
from common.core.devices import DeviceTransfer, default_device
from common.core.evaluation import evaluating
from common.run.history import read_history
from common.training.loader import batch_of
from common.training.optimizers import make_optimizer
from contests.timing import Clock, recipe_task, timed_fit

WARM_UP_STEPS = 20
"""Enough for most shapes to be met."""
TOY_SIZES = {
    "vae": "--channels 4",
    "moco": "--image-size 16 --group-size 2 --round-size 8 --actors 0",
    "retrieval": "--image-size 32",
    "classifier": "",
    "captioning": "",
}


def untrained_captioner(folder: Path, is_toy: bool) -> list[object]:
    """Save a Whisper and a GPT-2 of the preset's sizes with random weights. Return the flags."""
    import transformers as hf
    from tokenizers import ByteLevelBPETokenizer

    from common.methods.captioning.demo import SOUNDS

    width, layers = (24, 1) if is_toy else (768, 12)
    encoder, decoder = folder / "whisper", folder / "gpt2"
    with FileLock(folder / "models.lock"):
        if not (decoder / "tokenizer.json").exists():
            sizes: dict[str, Any] = {"d_model": width, "encoder_ffn_dim": 4 * width}
            sizes |= {"encoder_layers": layers, "encoder_attention_heads": 12}
            sizes |= {"decoder_layers": 1, "decoder_attention_heads": 12}
            hf.WhisperModel(hf.WhisperConfig(**sizes)).save_pretrained(encoder)
            hf.WhisperFeatureExtractor().save_pretrained(encoder)
            config = hf.GPT2Config(n_embd=width, n_layer=layers, bos_token_id=0, eos_token_id=0)
            hf.GPT2LMHeadModel(config).save_pretrained(decoder)
            pieces = ByteLevelBPETokenizer()
            pieces.train_from_iterator(list(SOUNDS) * 3, 400, special_tokens=["<end>"])
            tokenizer = hf.PreTrainedTokenizerFast(
                tokenizer_object=pieces._tokenizer, eos_token="<end>"
            )
            tokenizer.save_pretrained(decoder)
    return ["--encoder", encoder, "--decoder", decoder]


def one_batch(config: Any, task: Task) -> Any:
    device = default_device()
    indices = batch_of(task, config, 1)
    examples = Examples(indices, range(len(indices)), 1, config.seed, device.type == "cuda")
    if rounds := task.data.rounds:  # only on a CPU
        views = rounds.peek(indices)
        query, key = (torch.stack([torch.tensor(pair[at]) for pair in views]) for at in (0, 1))
        return {"query": query, "key": key, "key_index": torch.arange(len(indices))}
    return DeviceTransfer(device)(task.load(examples))


def plain_loop(config: Any, task: Task, clock: Clock) -> None:
    accelerator = Accelerator(cpu=default_device().type == "cpu")
    model = accelerator.prepare_model(task.model.train())
    if task.data.prepare:
        with evaluating(task.model):
            task.data.prepare(Evaluator(accelerator.device, config.seed))
    optimizer, batch = make_optimizer(config, task.model, ()), one_batch(config, task)
    batch_loss, after_step = task.objective.batch_loss, task.objective.after_step
    for step in range(1, clock.steps + 1):
        clock.begin(step)
        optimizer.zero_grad()
        outputs = task.forward(model, batch, step)
        loss = (
            batch_loss(outputs, step)["loss"] if batch_loss else outputs["loss"] / config.batch_size
        )
        loss.backward()
        if config.clip_norm:
            torch.nn.utils.clip_grad_norm_(task.model.parameters(), config.clip_norm)
        optimizer.step()
        if after_step:
            with torch.no_grad():
                after_step(outputs, step)


def main(recipe: str, steps: int, shared: Path, is_toy: bool) -> None:
    flags: list[object] = ["--preset", "paper", "--val-fraction", 0, "--log-every", 10]
    if recipe == "captioning":
        flags += untrained_captioner(shared, is_toy)
    if recipe == "retrieval":  # the preset's network, without its download
        flags += ["--backbone", "resnet50"]
    if is_toy:
        flags += [*TOY_SIZES[recipe].split(), "--batch-size", 4, "--log-every", 1]
    warm_up, result = 1 if is_toy else WARM_UP_STEPS, Path("result.json")

    config, task = recipe_task(recipe, *flags)
    if not is_toy:  # so few steps would not seem worth any workers
        config = config.model_copy(update={"workers": config.workers or 4})
    run = timed_fit(config, task, clock := Clock(warm_up, steps))
    rows = read_history(run / "metrics.jsonl")
    shutil.rmtree(run)
    found = {
        "batch_size": config.batch_size,
        "steps_a_second": clock.steps_a_second,
        "data_wait": median(row["train/data_wait"] for row in rows[len(rows) // 2 :]),
    }
    result.write_text(json.dumps(found))
    del task
    plain_loop(*recipe_task(recipe, *flags), plain := Clock(warm_up, steps))
    found["plain_steps_a_second"] = plain.steps_a_second
    found["ratio"] = clock.steps_a_second / plain.steps_a_second
    result.write_text(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]), sys.argv[4] == "1")
