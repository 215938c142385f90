"""my_recipe: tunes a language model of the Hub with LoRA. It needs peft."""

from typing import Any

from datasets import Dataset
from pydantic import Field, PositiveInt
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from common import Config, Exported, Recipe, Schedule, Task, UserError, dataset_task, load_texts


class Settings(Config):
    """Tune a language model. --data is a .txt with an example a line, or a table of texts."""

    recipe = "my_recipe"

    model: str = "distilbert/distilgpt2"
    """A causal language model's Hub id or folder."""
    lora_rank: PositiveInt = 4
    """The rank of the adapters, which alone are trained and saved."""
    max_tokens: int = Field(128, ge=2)
    """Longer texts are cut here."""
    dropout: bool = True
    """Keep the model's own dropout."""
    steps: int | None = 100
    batch_size: int = 8
    lr: float = 2e-3
    clip_norm: float = 1.0
    schedule: Schedule = "linear"
    log_every: int = 10
    eval_every: int = 50


def generated() -> list[str]:
    return [f"{a} plus {b} makes {a + b}" + "!" * (a % 3) for a in range(25) for b in range(25)]


def make_model(config: Settings) -> nn.Module:
    # These take seconds to import, which --help need not wait for.
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(config.model, dtype="float32", use_kernels=False)
    base.config.use_cache = False
    for module in base.modules():
        if isinstance(module, nn.Dropout) and not config.dropout:
            module.p = 0.0
    rank = config.lora_rank
    return get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank))


def collate(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Pad on the right. The label -100 keeps the padding out of the loss."""
    labels = pad_sequence([row["input_ids"] for row in rows], batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def build(config: Settings) -> Task:
    from transformers import AutoTokenizer

    data = load_texts(config, generated)
    try:
        tokenizer = AutoTokenizer.from_pretrained(config.model)
        model = make_model(config)
    except OSError as error:
        raise UserError(f"--model {config.model} cannot be loaded: {error}") from None

    def tokenised(texts: list[str] | None) -> Dataset | None:
        if texts is None:
            return None
        ended = [text + (tokenizer.eos_token or "") for text in texts]
        tokens = tokenizer(ended, truncation=True, max_length=config.max_tokens)["input_ids"]
        return Dataset.from_dict({"input_ids": tokens}).with_format("torch")

    # Without a loss function, the model's own loss is taken, and weighted by tokens.
    return dataset_task(
        config,
        model,
        tokenised(data.train),
        collate=collate,
        val=tokenised(data.val),
        test=tokenised(data.test),
        fingerprint=data.fingerprint(),  # a resume on other texts is refused
        exported=tuple(name for name, weight in model.named_parameters() if weight.requires_grad),
    )


def restore(saved: Exported[Settings]) -> nn.Module:
    model = make_model(saved.config)
    model.load_state_dict(saved.weights, strict=False)  # model/ holds only the adapters
    return model.requires_grad_(False).eval().to(saved.evaluator.device)


recipe = Recipe(Settings, build, restore)

if __name__ == "__main__":
    recipe.main()
