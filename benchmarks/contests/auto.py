"""One path of `auto`, for `gpu.py`, on generated data and random weights of the real sizes.

It writes result.json where it runs.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean

import numpy as np
import transformers as hf
from PIL import Image

from common import fit
from common.cli.catalogue import load_recipe
from common.core.devices import default_device
from common.core.outputs import Outputs
from common.core.storage import write_file
from common.methods.captioning.demo import generated_sounds
from common.run.history import read_history


def photographs(count: int, is_toy: bool, toy_layers: int = 1) -> list[object]:
    width, layers, side = (24, toy_layers, 28) if is_toy else (384, 12, 224)
    config = hf.Dinov2Config(hidden_size=width, num_hidden_layers=layers, num_attention_heads=6)
    hf.Dinov2Model(config).save_pretrained("backbone")
    size = {"shortest_edge": side}
    processor = {"image_processor_type": "BitImageProcessor", "size": size, "crop_size": side}
    Path("backbone/preprocessor_config.json").write_text(json.dumps(processor))
    for number in range(count):
        (folder := Path("data", str(number // 10))).mkdir(parents=True, exist_ok=True)
        blotches = np.random.default_rng(number).integers(256, size=(8, 8, 3), dtype=np.uint8)
        Image.fromarray(blotches).resize((side, side)).save(folder / f"{number}.jpg")
    return ["--data", "data", "--backbone", Path("backbone").absolute()]


def sounds(count: int, is_toy: bool) -> list[object]:
    width, layers = (24, 1) if is_toy else (512, 6)
    sizes = {"d_model": width, "encoder_ffn_dim": 4 * width, "encoder_layers": layers}
    sizes |= {"encoder_attention_heads": 8, "decoder_layers": 1, "decoder_attention_heads": 8}
    hf.WhisperModel(hf.WhisperConfig.from_dict(sizes)).save_pretrained("encoder")
    hf.WhisperFeatureExtractor().save_pretrained("encoder")
    clips = generated_sounds(count)
    for clip in clips:
        write_file(Path("data", clip.name), clip.file.read())
    rows = ((clip.name, clip.captions[0], at % 4, at % 4) for at, clip in enumerate(clips))
    Outputs(overwrite=True).write_csv(
        Path("data/metadata.csv"), ("file_name", "caption", "label", "speaker"), rows
    )
    return ["--data", "data", "--encoder", Path("encoder").absolute()]


def series(count: int, is_toy: bool) -> list[object]:
    y = np.arange(count) % 4
    np.savez("data.npz", x=np.random.default_rng(0).normal(y[:, None], 3, (count, 128)), y=y)
    return ["--data", "data.npz"]


NO_JUDGES = ["--word-judge", "off", "--speaker-judge", "off"]
LARGE_BATCH = ["--no-freeze-backbone", "--views", "0", "--batch-size", "512", "--layer-groups", "4"]
"""What `auto` takes for a large set."""
PATHS = {
    "photographs": ("classifier", photographs, 1200, []),
    "fine_tuning": ("classifier", photographs, 1200, LARGE_BATCH),
    "series": ("classifier", series, 3000, []),
    "sounds": ("classifier", sounds, 300, []),
    "retrieval": ("retrieval", photographs, 1200, []),
    "moco": ("moco", photographs, 1200, []),
    "captioning": ("captioning", sounds, 300, ["--sentence-model", "none"]),
    "vae": ("vae", sounds, 100, NO_JUDGES),
}


def main(path: str, is_toy: bool) -> None:
    name, make, count, own = PATHS[path]
    flags = [*make(40 if is_toy else count, is_toy), *own, "--output", "run", "--log-every", 1]
    recipe, _ = load_recipe(name)
    config = recipe.parse([*map(str, flags), "--steps", "2" if is_toy else "40"])
    query = "nvidia-smi --id=0 --query-gpu=utilization.gpu --format=csv,noheader,nounits -lms 200"
    is_watched = default_device().type == "cuda"
    watcher = subprocess.Popen(query.split(), stdout=subprocess.PIPE) if is_watched else None
    started = time.monotonic()
    rows = read_history(fit(config, recipe.build, owns_process=True) / "metrics.jsonl")
    found = {"seconds": time.monotonic() - started}
    found["examples_a_second"] = rows[-1]["train/examples_per_second"]
    if watcher:
        watcher.terminate()
        found["device_busy"] = fmean(map(float, watcher.communicate()[0].split())) / 100
    Path("result.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2] == "1")
