"""Generated traces, for the demo and the tests: a drifting baseline with events on it."""

import numpy as np

from common.core.randomness import generator
from common.data.examples import Example, ExampleSet

SHAPES = {
    "spike": lambda u: np.exp(-((6 * u) ** 2)),
    "bump": lambda u: np.exp(-((1.5 * u) ** 2)),
    "decay": lambda u: (u > -0.8) * np.exp(-2 * np.maximum(u + 0.8, 0)),
    "plateau": lambda u: 1.0 * (np.abs(u) < 0.7),
    "doublet": lambda u: np.exp(-((5 * (np.abs(u) - 0.45)) ** 2)),
    "burst": lambda u: (np.abs(u) < 0.9) * np.sin(5 * u) ** 4,
}
EVENTS = [f"{shape}_{way}" for shape in SHAPES for way in ("up", "down")]


def generated_traces(count: int = 1000, max_events: int = 1, seed: int = 0) -> ExampleSet:
    """Generate traces of 96 to 160 values, each with up to `max_events` of twelve classes."""
    traces = ExampleSet()
    for index in range(count):
        rng = generator(seed, "traces", index)
        time = np.arange(rng.integers(96, 161))
        values = 0.3 * np.sin(time / rng.uniform(25, 60) + rng.uniform(0, 7))
        events = rng.choice(EVENTS, rng.integers(1, max_events + 1), replace=False).tolist()
        for turn, event in enumerate(events):
            shape, way = event.split("_")
            centre = len(time) * (turn + rng.uniform(0.35, 0.65)) / len(events)
            height = rng.uniform(0.8, 1.6) * (1 if way == "up" else -1)
            values += height * SHAPES[shape]((time - centre) / rng.uniform(11, 15))
        values += rng.normal(0, 0.15, len(time))
        trace = values.round(3).astype(np.float32)[:, None]  # machines differ in a sine's last bit
        traces.append(Example(f"trace-{index}", dict.fromkeys(events, 1.0), "", [trace], 0))
    return traces
