"""Prints one JSON object for each example.

    python predict.py FILE...

A FILE may also be a folder or a zip. about.json has the classes and how inputs are prepared.
"""

import io
import json
import re
import sys
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

HERE = Path(__file__).parent
ABOUT = json.loads((HERE / "about.json").read_text(encoding="utf-8"))
GRAPHS = {file.stem: onnxruntime.InferenceSession(file) for file in HERE.glob("*.onnx")}

Examples = Iterator[tuple[dict[str, Any], np.ndarray]]


def run(*inputs: np.ndarray, graph: str = "model") -> np.ndarray:
    """Run a graph on a batch of any size."""
    names = [own.name for own in GRAPHS[graph].get_inputs()]
    return GRAPHS[graph].run(None, dict(zip(names, inputs, strict=True)))[0]


def read_image(name: str, content: bytes) -> Examples:
    """Yield uint8 (size, size, 3): upright, on white, resized and cropped as in training."""
    from PIL import Image, ImageOps

    size, side = ABOUT["size"], ABOUT["side"]
    opened = Image.open(io.BytesIO(content))
    opened.draft(None, (4 * side, 4 * side))
    image = ImageOps.exif_transpose(opened)
    if image.mode.startswith(("I", "F")):  # more than 8 bits
        values = np.nan_to_num(np.asarray(image, float), posinf=0, neginf=0)
        whole = min(0, values.min()), max(1 if image.mode == "F" else 65535, values.max())
        low, high = ABOUT["pixel_range"] or whole
        image = Image.fromarray(
            ((values.clip(low, high) - low) * 255 / (high - low)).round().astype("B")
        )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    box, margin = None, (side - size) // 2
    if ABOUT["fit"] == "crop":
        resized = np.array([int(side * length / min(image.size)) for length in image.size])
        corner, scales = (resized - size) // 2 - margin, np.tile(image.size / resized, 2)
        box = tuple((np.r_[corner, corner + side] * scales).clip(0, image.size * 2))
    pixels = np.asarray(image.convert("RGB").resize((side, side), ABOUT["resample"], box))
    yield {"name": name}, pixels[margin : margin + size, margin : margin + size]


def read_sound(name: str, content: bytes) -> Examples:
    """Yield the mono wave at the model's rate."""
    import soundfile
    import soxr

    wave, rate = soundfile.read(io.BytesIO(content), dtype="float32", always_2d=True)
    wave = soxr.resample(wave.mean(axis=1), rate, ABOUT["sample_rate"])
    wave = np.pad(wave, (0, max(0, ABOUT["fewest_samples"] - len(wave))))
    yield {"name": name}, wave[: ABOUT.get("most_samples")]


def read_series(name: str, content: bytes) -> Examples:
    """Yield each float32 (time, channels) series of a file, or each window of a recording."""
    found = arrays_of(name, content) if name.endswith((".npy", ".npz")) else table_of(content)
    for number, values in enumerate(found):
        values = np.array(values if values.shape[1] == ABOUT["channels"] else values.T, np.float32)
        values = values[: np.flatnonzero(~np.isnan(values).all(axis=1))[-1] + 1]
        for channel in values.T:
            if (gaps := np.isnan(channel)).any() and not gaps.all():
                channel[gaps] = np.interp(
                    np.flatnonzero(gaps), np.flatnonzero(~gaps), channel[~gaps]
                )
        about = {"name": name if len(found) == 1 else f"{name}:{number}"}
        if not (size := ABOUT["window"]):
            yield about, values
            continue
        for start in range(0, len(values) - size + 1, ABOUT["stride"] or size):
            yield about | {"start": start, "end": start + size - 1}, values[start : start + size]


def arrays_of(name: str, content: bytes) -> list[np.ndarray]:
    loaded = np.load(io.BytesIO(content))
    array = loaded if name.endswith(".npy") else max(loaded.values(), key=np.size)
    if ABOUT["channels"] == 1:
        return [own.reshape(-1, 1) for own in (array if array[0].size > 1 else [array])]
    return list(array) if array.ndim == 3 else [array]


def table_of(content: bytes) -> list[np.ndarray]:
    """Read a .ts file, one recording with a column for each channel, or a series in each row."""

    def numbers(cells: list[str]) -> np.ndarray:
        return np.array([cell if cell not in ("", "?", "NA") else "nan" for cell in cells], float)

    text, channels = content.decode("utf-8-sig"), ABOUT["channels"]
    lines = [
        line.strip() for line in text.splitlines() if line.strip()[:1] not in ("", "#", "%", "@")
    ]
    if "@data" in text.lower():
        series = (line.split(":")[:channels] for line in lines)
        return [np.stack([numbers(own.split(",")) for own in parts], axis=1) for parts in series]
    mark = next((mark for mark in "\t;," if mark in lines[0]), None)
    rows = [[cell.strip(' "').replace(",", ".") for cell in line.split(mark)] for line in lines]
    header, names = [cell.lower() for cell in rows[0]], ABOUT["channel_names"]
    if names and not re.match(r"[-+.\d]", header[-1]):
        if len({row[at] for row in rows[1:] for at, own in enumerate(header) if own == "id"}) > 1:
            raise ValueError("it holds several recordings, and each needs a file of its own")
        places = [header.index(name.lower()) for name in names]
        return [np.stack([numbers([row[at] for at in places]) for row in rows[1:]])]
    if sum(bool(re.fullmatch(r"[a-z_]+\d+", cell)) for cell in header) > 1 or "label" in header:
        places = [at for at, cell in enumerate(header) if cell[-1:].isdigit()]
        return [numbers([row[at] for at in places]).reshape(channels, -1).T for row in rows[1:]]
    if len(rows[0]) == channels:
        return [np.stack([numbers(row) for row in rows])]
    if ABOUT["length"]:
        has_labels = len(rows[0]) == ABOUT["length"] + 1
    else:
        has_labels = all(row[0] in ABOUT["classes"] for row in rows)
    return [numbers(row[has_labels:])[:, None] for row in rows]


def describe_classes(probabilities: np.ndarray) -> dict[str, Any]:
    each = dict(zip(ABOUT["classes"], probabilities.tolist(), strict=True))
    label = max(each, key=each.__getitem__)
    if ABOUT["labels"] == "multi":
        label = ";".join(name for name in each if each[name] >= 0.5)
    return {"label": label, "probabilities": each}


def describe_numbers(values: np.ndarray) -> dict[str, Any]:
    each = dict(zip(ABOUT["classes"], values.tolist(), strict=True))
    return {"value": values.item() if len(each) == 1 else each}


def describe_embedding(embedding: np.ndarray) -> dict[str, Any]:
    return {"embedding": embedding.tolist()}


def describe_caption(prefix: np.ndarray) -> dict[str, Any]:
    """Write the likeliest token again and again, but no run of `no_repeat` tokens twice."""
    tokens: list[int] = []
    size = ABOUT["no_repeat"]
    while len(tokens) < ABOUT["max_tokens"]:
        scores = run(prefix[None], np.array([[ABOUT["start"], *tokens]]), graph="decoder")[0]
        scores[ABOUT["suppressed"] + ([] if tokens else [ABOUT["end"]])] = -1
        for at in range(len(tokens) - size + 1 if size else 0):
            if tokens[at : at + size - 1] == tokens[len(tokens) - size + 1 :]:
                scores[tokens[at + size - 1]] = -1
        if (best := int(scores.argmax())) == ABOUT["end"]:
            break
        tokens.append(best)
    if "words" in ABOUT:  # which follow the two special tokens
        return {"caption": " ".join(ABOUT["words"][token - 2] for token in tokens)}
    if "decode" not in ABOUT:
        from tokenizers import Tokenizer

        ABOUT["decode"] = Tokenizer.from_str(ABOUT["tokenizer"]).decode
    return {"caption": " ".join(ABOUT["decode"](tokens).split())}


def files_of(argument: str) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of a file, or of each fitting one in a folder or a zip."""
    path = Path(argument)

    def fits(name: str) -> bool:
        is_hidden = any(part.startswith((".", "__MACOSX")) for part in name.split("/"))
        return name.lower().endswith(tuple(ABOUT["suffixes"])) and not is_hidden

    if path.is_dir():
        names = sorted(file.relative_to(path).as_posix() for file in path.rglob("*"))
        yield from ((name, (path / name).read_bytes()) for name in filter(fits, names))
    elif path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            yield from ((name, archive.read(name)) for name in filter(fits, archive.namelist()))
    else:
        yield argument, path.read_bytes()


def main(read: Callable[[str, bytes], Examples], describe: Callable[[Any], dict[str, Any]]) -> None:
    if not sys.argv[1:] or sys.argv[1] in ("-h", "--help"):
        sys.exit(__doc__)
    for argument in sys.argv[1:]:
        name = argument
        try:
            for name, content in files_of(argument):
                for about, example in read(name, content):
                    print(json.dumps(about | describe(run(example[None])[0])))
        except Exception as error:
            sys.exit(f"Error: {name!r} cannot be used: {error}")


if __name__ == "__main__":
    main(read_image, describe_classes)
