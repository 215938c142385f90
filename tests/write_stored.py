"""Write what a release stores, for test_stored.py: `python tests/write_stored.py FOLDER`.

Run it once for each format, with the release that writes that format on the path. It uses only
documented commands and names. The data is generated, and the pretrained parts are tiny and random.
"""

import contextlib
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

SHORT = "--steps 4 --batch-size 4 --log-every 1 --warmup-steps 0 --keep 1"
PHOTOS = "--data data/photos --backbone models/dinov2"
RUNS = {
    "encoder_vae": "vae --data data/sounds --encoder models/whisper --channels 4 --code-size 2 "
    "--segment-frames 8 --pairs 0 --val-fraction 0 --word-judge off --speaker-judge off",
    "ridge": "classifier --data data/photos --backbone models/dinov2 --views 1",
    "fixed": "classifier --data data/series.csv",
    "blend": "classifier --data data/series.csv --network blend --width 2",
    "layers": "retrieval --data data/photos --backbone models/dinov2 --views 1 "
    "--embedding-size 8 --per-class 2",
    "captioner": "captioning --data data/sounds --encoder models/whisper --decoder-width 32 "
    "--decoder-layers 1 --sentence-model none",
    "streamed": "moco --data shards --stream --width 2 --image-size 16 --head-width 4 "
    "--embedding-size 4 --queue-size 8 --round-size 8 --group-size 2 --val-fraction 0",
    "own": "./prices.py --data data/prices.csv --width 4",
    "finetune": f"classifier {PHOTOS} --views 1 --no-freeze-backbone --val-fraction 0.25",
    "frozen": f"classifier {PHOTOS} --head linear --freeze-backbone",
    "unlabelled": f"classifier {PHOTOS} --views 0 --unlabelled-data data/pool",
    "votes": f"classifier {PHOTOS} --views 0 --table data/crowd/votes.csv",
    "sounds": "classifier --data data/sounds --encoder models/whisper",
    "network": "classifier --data data/photos --preset small --width 2 --image-size 16",
    "tuned_layers": f"retrieval {PHOTOS} --views 1 --no-freeze-backbone --embedding-size 8 "
    "--per-class 2",
    "adapter": f"moco {PHOTOS} --embedding-size 4 --optimizer sgd --val-fraction 0.25",
    "student": "moco --data data/photos --teacher models/dinov2 --backbone small --width 2 "
    "--image-size 16 --round-size 8 --optimizer sgd --val-fraction 0.25",
    "mel_vae": "vae --data data/sounds --channels 4 --code-size 2 --segment-frames 8 --pairs 0 "
    "--val-fraction 0",
    "normal": f"classifier {PHOTOS} --labels normal --image-size 28",
    "picture_captioner": f"captioning {PHOTOS} --table data/crowd/votes.csv --caption-column "
    "rater_1 --decoder-width 32 --decoder-layers 1 --sentence-model none",
    "sketch": "retrieval --data data/series.csv --embedding-size 8 --per-class 2",
    "sound_search": "retrieval --data data/sounds --encoder models/whisper --embedding-size 8 "
    "--per-class 2",
}
SEARCH = "tune ./prices.py --data data/prices.csv --width 4 --steps 4 --keep 1 --output search"


def write_data():
    from tiny_models import save

    rng = np.random.default_rng(0)
    for kind in ("dinov2", "whisper"):
        save(kind, Path("models", kind))
    for number, name in enumerate(("red", "green", "blue")):
        Path("data/photos", name).mkdir(parents=True)
        for take in range(4):
            pixels = rng.integers(120, size=(6, 6, 3)) + 120 * np.eye(3, dtype=int)[number]
            picture = Image.fromarray(pixels.astype(np.uint8)).resize((30, 30), Image.NEAREST)
            picture.save(f"data/photos/{name}/{take}.png")
    rows, time = ["file_name,caption"], np.arange(6400) / 16_000
    for name, hertz in (("low", 110), ("high", 220)):
        Path("data/sounds", name).mkdir(parents=True)
        for take in range(2):
            wave = sum(np.sin(2 * np.pi * k * (hertz + 9 * take) * time) / k for k in range(1, 9))
            wave = 0.2 * wave * np.hanning(len(time)) + rng.normal(0, 0.003, len(time))
            soundfile.write(f"data/sounds/{name}/{take}.wav", wave, 16_000)
            rows.append(f"{name}/{take}.wav,a {name} hum")
    Path("data/sounds/metadata.csv").write_text("\n".join(rows) + "\n")
    rows = ["label," + ",".join(f"t{moment}" for moment in range(12))]
    for number in range(16):
        values = np.linspace(-1, 1, 12) * (-1) ** number + rng.normal(0, 0.6, 12)
        rows.append(",".join([("up", "down")[number % 2], *map(str, values.round(2))]))
    Path("data/series.csv").write_text("\n".join(rows) + "\n")
    sizes = rng.normal(size=(40, 2))
    np.savetxt("data/prices.csv", np.c_[sizes, sizes.sum(1)], "%.2f", ",")
    Path("data/pool").mkdir()
    for number in range(24):
        pixels = rng.integers(120, size=(6, 6, 3)) + 120 * np.eye(3, dtype=int)[number % 3]
        picture = Image.fromarray(pixels.astype(np.uint8)).resize((30, 30), Image.NEAREST)
        picture.save(f"data/pool/{number}.png")
    rows = ["file_name,rater_1,rater_2,rater_3"]
    for photo in sorted(Path("data/photos").glob("*/*")):
        name = photo.parent.name
        rows.append(f"{name}/{photo.name},{name},{name},{rng.choice(['red', 'green', 'blue'])}")
    Path("data/crowd").mkdir()
    Path("data/crowd/votes.csv").write_text("\n".join(rows) + "\n")


def predictions(name, run):
    """What a stored run makes of its own data, as a flat list."""
    import soundfile
    import torch

    from common import load_model, load_predictor

    photos, sounds = (sorted(Path("data", kind).glob("*/*")) for kind in ("photos", "sounds"))
    if name == "own":
        return load_model(run)(torch.eye(2)).tolist()
    predictor = load_predictor(run)
    if name.endswith("captioner"):
        return predictor.caption(sounds if name == "captioner" else photos)
    if name == "normal":
        return predictor.anomaly_score(photos).tolist()
    if name in ("sketch", "sound_search"):
        return predictor.embed("data/series.csv" if name == "sketch" else sounds)[:, 0].tolist()
    if name.endswith("_vae"):  # the network's envelope, which a conversion then refines
        converter = predictor.converter.in_band
        source, target = (
            converter.encode(soundfile.read(sounds[at], dtype="float32")[0]) for at in (0, 2)
        )
        envelope, _ = converter.envelopes.predict(source, converter.envelopes.summarise([target]))
        return envelope[5::10, ::20].ravel().tolist()
    if hasattr(predictor, "embed") and not hasattr(predictor, "predict"):
        return predictor.embed(photos[::4]).ravel().tolist()
    inputs = {"fixed": "data/series.csv", "blend": "data/series.csv", "sounds": sounds}
    return predictor.predict_proba(inputs.get(name, photos))[:, 0].tolist()


def lockstep(command):
    subprocess.run([Path(sys.executable).with_name("lockstep"), *shlex.split(command)], check=True)


def write_runs():
    from common import load_index, load_predictor

    lockstep("new prices")
    lockstep("pack --data data/photos --output shards")
    expected = {}
    for name, command in RUNS.items():
        lockstep(f"{command} {SHORT} --output paused/{name} --stop-at 2")
        lockstep(f"{command} {SHORT} --output finished/{name}")
        rows = map(json.loads, Path("finished", name, "metrics.jsonl").read_text().splitlines())
        expected[name] = {"losses": [row["train/loss"] for row in rows if "train/loss" in row]}
        for state in ("paused", "finished"):
            expected[name][state] = predictions(name, f"{state}/{name}")
    sounds = sorted(Path("data/sounds").glob("*/*"))
    wave, _ = load_predictor("finished/encoder_vae").convert(sounds[0], sounds[2:])
    expected["encoder_vae"]["loudness"] = wave.reshape(8, -1).std(1).tolist()
    lockstep("retrieval index finished/layers --data data/photos --output index")
    vectors = load_predictor("finished/layers").embed("data/photos/red/0.png")
    expected["index"] = [[hit.name, hit.score] for hit in load_index("index").search(vectors, 3)[0]]
    lockstep(f"{SEARCH} --trials 2")
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")


def tidy(folder):
    """Remove what is only for looking at, and every trace of where this was written."""
    for pattern in ("**/samples", "**/wandb", "**/__pycache__", "**/.lock", "search/*.log"):
        for path in list(folder.glob(pattern)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    programs = re.escape(str(Path(sys.executable).parent))
    for path in folder.rglob("*"):
        if path.suffix in (".yaml", ".json"):
            path.write_text(
                re.sub(rf"({re.escape(str(folder))}|{programs})/", "", path.read_text())
            )


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(WANDB_MODE="disabled", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
        os.environ.update(HF_HOME=f"{scratch}/home", LOCKSTEP_CACHE=f"{scratch}/cache")
        (work := Path(scratch, "work").resolve()).mkdir()
        with contextlib.chdir(work), contextlib.redirect_stdout(io.StringIO()):
            write_data()
            write_runs()
        tidy(work)
        shutil.copytree(work, target)
