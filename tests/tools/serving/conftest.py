import shutil

import numpy as np
import pytest
import soundfile
from generated import RATE, beep, logger_file, write_waves
from harness import (
    CAPTIONING,
    CLASSIFIER,
    LIGHTER,
    MOCO,
    RETRIEVAL,
    TINY_VAE,
    VAE,
    train,
)
from servers import MARKUP


@pytest.fixture(scope="session")
def runs(tmp_path_factory, photos, pictures, recordings, sounds, tiny_model):
    """name -> a small run, made when it is first asked for."""
    folder, rng = tmp_path_factory.mktemp("served"), np.random.default_rng(0)
    shutil.copytree(photos, folder / "photos")
    (folder / "photos/red").rename(folder / "photos" / MARKUP)
    for subject in "abc":
        logger_file(folder / f"logs/{subject}.csv", [("slow", 160), ("fast", 160)], rng, subject)
    for name, take in ((name, take) for name in ("low", "high") for take in range(12)):
        (folder / "beeps" / name).mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / f"beeps/{name}/{take}.wav", beep(name, rng), RATE)
    write_waves(folder / "waves.csv", ["slow", "fast"] * 15)
    paces = rng.uniform(0.3, 0.9, 30)
    write_waves(
        folder / "prices.csv", (200_000 * paces).round(2).tolist(), paces, header=("price",)
    )
    whisper, short = tiny_model("whisper"), "--preset small --steps 2 --batch-size 6"
    ways = {
        "photos": (CLASSIFIER, folder / "photos", "--steps 2 --backbone", tiny_model("dinov2")),
        "logs": (CLASSIFIER, folder / "logs", "--steps 2 --network rocket --window 32"),
        "beeps": (CLASSIFIER, folder / "beeps", "--steps 2 --no-group-related --encoder", whisper),
        "waves": (CLASSIFIER, folder / "waves.csv", "--steps 2 --network rocket"),
        "prices": (
            CLASSIFIER,
            folder / "prices.csv",
            "--steps 2 --network rocket --label-key price --labels regression",
        ),
        "normal": (
            CLASSIFIER,
            folder / "beeps/low",
            "--steps 2 --labels normal --encoder",
            whisper,
        ),
        # After two steps, all its embeddings would be alike to rounding.
        "retrieval": (RETRIEVAL, pictures, short, LIGHTER["retrieval"], "--steps 60"),
        "moco": (MOCO, pictures, short, LIGHTER["moco"]),
        "captioning": (CAPTIONING, sounds, short, LIGHTER["captioning"]),
        "vae": (VAE, recordings, "--preset small --val-fraction 0", TINY_VAE),
    }

    def run_of(name):
        script, *flags = ways[name]
        run = folder / "runs" / name
        return run if run.exists() else train(script, run, "--data", *flags)

    return run_of
