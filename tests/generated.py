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
