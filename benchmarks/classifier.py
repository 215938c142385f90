"""Train the classifier with its defaults on public sets, and print the test figures.

python benchmarks/classifier.py audio|several|hapt
"""

from pathlib import Path

import numpy as np
from running import choose, data, print_row, train, zips

from common.series.demo import EVENTS, generated_traces
from common.series.io.traces import stacked


def archive(name: str) -> list[object]:
    (known,), (unseen,) = (data("timeseries", name).glob(f"*_{s}.*") for s in ("TRAIN", "TEST"))
    return ["--data", known, "--test-data", unseen]


def audio() -> None:
    _, results = train("classifier", "esc10", *zips("esc10"), "--preset", "small")
    print_row("Accuracy", "Seconds")
    print_row(results["test/accuracy"], results["seconds"])


def several() -> None:
    """Generated traces, written as a lab would store them: signals and a multi-hot array."""
    traces, folder = generated_traces(1000, max_events=3), Path("runs/generated-traces")
    folder.mkdir(parents=True, exist_ok=True)
    signals = stacked([item.values[:, 0] for item in traces])
    hot = np.array([[name in item.label for name in EVENTS] for item in traces])
    for name, part in (("train", slice(500)), ("test", slice(500, None))):
        np.savez(folder / f"{name}.npz", x=signals[part], y=hot[part], class_names=EVENTS)
    files = [
        "--preset",
        "small",
        "--data",
        folder / "train.npz",
        "--test-data",
        folder / "test.npz",
    ]
    heartbeats, _ = train("classifier", "ECG200", *archive("ECG200"), "--preset", "small")
    print_row("--labels", "From", "Mean average precision", "Seconds")
    for labels in ("multi", "soft"):
        for start, flags in (("nothing", []), ("ECG200", ["--init-from", heartbeats])):
            _, results = train("classifier", "traces", *files, "--labels", labels, *flags)
            print_row(labels, start, results["test/mean_average_precision"], results["seconds"])


def hapt() -> None:
    _, results = train("classifier", "hapt", *zips("hapt"), "--window", 128, "--stride", 64)
    print_row("Accuracy", "Macro F1", "Calibration error", "Seconds")
    names = "test/accuracy", "test/macro_f1", "test/calibration_error", "seconds"
    print_row(*map(results.get, names))


if __name__ == "__main__":
    choose(audio, several, hapt)
