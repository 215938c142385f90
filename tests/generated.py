"""Generated sounds, pictures and logger files whose deciding place is known."""

import numpy as np
from harness import write_table
from PIL import Image

RATE = 16_000
PITCHES = {"low": 500, "high": 3000}


def beep(name, rng, seconds=1.0):
    time = np.arange(int(seconds * RATE)) / RATE
    tone = rng.uniform(0.1, 0.3) * np.sin(
        2 * np.pi * PITCHES[name] * rng.uniform(0.95, 1.05) * time
    )
    return tone + rng.normal(0, 0.002, len(time))


def spotted(colour, rng, top=None, left=None):
    """Grey noise of 48 by 64 pixels, with a square of 12 in one colour."""
    pixels = rng.integers(100, 140, size=(48, 64, 1)).repeat(3, axis=2)
    top, left = (rng.integers(36), rng.integers(52)) if top is None else (top, left)
    pixels[top : top + 12, left : left + 12] = (
        255 * np.eye(3)[["red", "green", "blue"].index(colour)]
    )
    return Image.fromarray(pixels.astype(np.uint8))


def logger_file(path, plan, rng, subject="a"):
    """Ten rows a second. Only the channel `y` tells the activity, by its pitch."""
    rows = []
    for activity, count in plan:
        pace, phase = {"slow": 0.4, "fast": 1.4, "": 0}[activity], rng.uniform(0, 6)
        for at in range(count):
            x, y = rng.normal(0, 0.2, 2) + np.array([0, np.sin(pace * at + phase) * bool(pace)])
            rows.append((f"{len(rows) / 10:.1f}", f"{x:.3f}", f"{y:.3f}", subject, activity))
    return write_table(path, ("time", "x", "y", "subject", "activity"), *rows)


STEPS = [f"t{step}" for step in range(32)]


def wave(rng, pace, noise=0.2):
    """32 values of a sine at a random phase."""
    return (np.sin(np.arange(32) * pace + rng.uniform(0, 6)) + rng.normal(0, noise, 32)).round(3)


def write_waves(path, labels, paces=None, header=("label",), seed=0):
    """A CSV with a row for each series. By default two paces alternate."""
    rng = np.random.default_rng(seed)
    paces = paces if paces is not None else [(0.3, 0.9)[n % 2] for n in range(len(labels))]
    cells = (label if isinstance(label, list | tuple) else [label] for label in labels)
    rows = ([*label, *wave(rng, pace)] for label, pace in zip(cells, paces, strict=True))
    return write_table(path, [*header, *STEPS], *rows)


def blotches(rng, side=32):
    """A picture of smooth noise, which says nothing of any label."""
    coarse = Image.fromarray(rng.integers(0, 255, (6, 6, 3), dtype=np.uint8))
    pixels = np.asarray(coarse.resize((side, side), Image.BICUBIC)) + rng.normal(
        0, 6, (side, side, 3)
    )
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_blotches(folder, count, classes="ab", seed=0):
    rng = np.random.default_rng(seed)
    for number in range(count):
        path = folder / classes[number % len(classes)] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        blotches(rng).save(path)
    return folder


def beeps(rng, kinds, rate=16_000):
    """Half-second tones between seconds of faint hiss, and their label track."""
    parts, track, seconds = [], "", np.arange(rate // 2) / rate
    for number, kind in enumerate(kinds):
        hertz = {"low": 500, "high": 2000}[kind] * rng.uniform(0.95, 1.05)
        parts += [np.zeros(rate), 0.3 * np.sin(2 * np.pi * hertz * seconds)]
        track += f"{1.5 * number + 1}\t{1.5 * number + 1.5}\t{kind}\n"
    sound = np.concatenate([*parts, np.zeros(rate)])
    return sound + rng.normal(0, 0.001, len(sound)), track
