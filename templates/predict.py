"""Prints one JSON object for each example.

    python predict.py [--force] FILE...

A FILE may also be a folder or a zip. It is read by Lockstep's own code, which lies beside this
script, as about.json says. --force takes series that are unlike the training data too.
"""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

HERE = Path(__file__).parent
ABOUT = json.loads((HERE / "about.json").read_text(encoding="utf-8"))
GRAPHS = {file.stem: onnxruntime.InferenceSession(file) for file in HERE.glob("*.onnx")}

Examples = Iterator[tuple[dict[str, Any], list[np.ndarray]]]
"""What is printed of each example, and the graph's inputs: one, or the parts of a long sound."""


def run(*inputs: np.ndarray, graph: str = "model") -> np.ndarray:
    """Run a graph on a batch of any size, and return its first output."""
    return all_outputs(*inputs, graph=graph)[0]


def all_outputs(*inputs: np.ndarray, graph: str = "model") -> list[np.ndarray]:
    names = [node.name for node in GRAPHS[graph].get_inputs()]
    return GRAPHS[graph].run(None, dict(zip(names, inputs, strict=True)))


def outputs_for(parts: list[np.ndarray]) -> list[np.ndarray]:
    """Return the outputs of each part in turn, without the batch's axis."""
    return [output[0] for part in parts for output in all_outputs(part[None])]


def open_files(argument: str) -> Any:
    """List the files of a folder or a zip, or the one that is named."""
    from common.data.files.listing import list_files
    from common.data.reading import Reading
    from common.data.rows import Source

    if not (path := Path(argument)).exists() or ".tar" in path.suffixes or path.suffix == ".tgz":
        sys.exit(f"Error: {argument!r} is no file, folder or zip.")
    return Source(argument, path, list_files(path, Reading()), suffixes=ABOUT["suffixes"])


def name_of(file: Any, source: Any) -> str:
    return source.name if Path(file.where) == source.path else file.name


def each_decoded(argument: str, decode: Callable[[bytes], Any]) -> Iterator[tuple[str, Any]]:
    from common.data.files.listing import Unreadable
    from common.data.reading import Reading
    from common.data.rows import Kind, files_of_kind

    source = open_files(argument)
    for file in files_of_kind(source.path, source.files, Kind("such", source.suffixes), Reading()):
        try:
            yield name_of(file, source), decode(file.read())
        except Unreadable as error:
            sys.exit(f"Error: {file.where!r} {error}.")


def read_image(argument: str) -> Examples:
    """Yield uint8 (size, size, 3), or as many channels as the model has bands for."""
    from common.vision.files import Framing, decode_image

    framing = Framing.of(ABOUT)
    black_and_white = ABOUT["pixel_range"] and tuple(ABOUT["pixel_range"])
    for name, stored in each_decoded(argument, lambda c: decode_image(c, framing, black_and_white)):
        yield {"name": name}, [framing.middle(stored[None])[0]]


def read_sound(argument: str) -> Examples:
    """Yield the mono wave at the model's rate: whole, or each window of a model that has them."""
    from common.audio.files import decode_audio
    from common.audio.windows import sound_windows
    from common.models.answers import time_as_number

    rate = ABOUT["sample_rate"]
    hop = ABOUT["hop"]
    for name, wave in each_decoded(argument, lambda content: decode_audio(content, rate)):
        if not ABOUT.get("window"):
            yield {"name": name}, parts_of(wave)
            continue
        frames = len(wave) // hop + ABOUT["extra_frames"]
        for window in sound_windows(frames, rate / hop, ABOUT["window"], ABOUT["stride"]):
            about = {
                "name": name,
                "start": time_as_number(window.start),
                "end": time_as_number(window.end),
            }
            yield about, [samples_of(wave, window.frames)]


def parts_of(wave: np.ndarray) -> list[np.ndarray]:
    """Cut a recording that is longer than a captioner hears at once."""
    from common.audio.windows import even_parts

    frames = len(wave) // ABOUT["hop"] + ABOUT["extra_frames"]
    runs = even_parts(frames, ABOUT.get("most_frames") or frames)
    return [samples_of(wave, run) for run in runs]


def samples_of(wave: np.ndarray, frames: range) -> np.ndarray:
    """Return the samples whose spectrogram has these frames."""
    hop = ABOUT["hop"]
    part = wave[frames.start * hop : (frames.stop + 1 - ABOUT["extra_frames"]) * hop - 1]
    return np.pad(part, (0, max(0, ABOUT["fewest_samples"] - len(part))))


def read_series(argument: str) -> Examples:
    """Yield each float32 (time, channels) series, or each window of a recording."""
    from common.data.reader_options import ReaderOptions
    from common.data.reading import Reading, ReadingFlags
    from common.models.answers import time_as_number
    from common.series.io.examples import read_examples
    from common.series.profile import SeriesProfile

    source = open_files(argument)
    options = ABOUT["options"]
    reading = Reading(ReadingFlags(**options), inherited=frozenset(options))
    reading.report.known_classes = set(ABOUT.get("classes", ()))
    found = read_examples(source, ReaderOptions(reading, **ABOUT["reader_options"])).series
    if ABOUT["profile"] and "--force" not in sys.argv:
        SeriesProfile(**ABOUT["profile"]).check([s.values for s in found], [s.name for s in found])
    for series in found:
        about = {"name": f"{name_of(series.file, source)}:{series.part}".removesuffix(":")}
        if window := series.window:
            about |= {"start": time_as_number(window.start), "end": time_as_number(window.end)}
        yield about, [series.values]


def describe_classes(outputs: np.ndarray, novelty: float = np.nan) -> dict[str, Any]:
    from common.models.answers import answer_of

    return answer_of(outputs, novelty, ABOUT["classes"], ABOUT["labels"], ABOUT["favour"])


def describe_anomaly(score: float) -> dict[str, Any]:
    from common.models.answers import familiarity

    return familiarity(score)


def describe_embedding(embedding: np.ndarray) -> dict[str, Any]:
    return {"embedding": embedding.tolist()}


def describe_caption(*outputs: np.ndarray) -> dict[str, Any]:
    """Take each part's prefix and its loudest band in turn. A silent part gets no words."""
    parts = zip(outputs[::2], outputs[1::2], strict=True)
    heard = [prefix for prefix, loudest in parts if loudest > ABOUT["silence"]]
    return {"caption": "; ".join(dict.fromkeys(map(sentence, heard)))}


def describe_picture(prefix: np.ndarray) -> dict[str, Any]:
    return {"caption": sentence(prefix)}


def sentence(prefix: np.ndarray) -> str:
    """Write the likeliest token again and again, but no run of `no_repeat` tokens twice."""
    tokens: list[int] = []
    size = ABOUT["no_repeat"]
    while len(tokens) < ABOUT["max_tokens"]:
        scores = run(prefix[None], np.array([[ABOUT["start"], *tokens]]), graph="decoder")[0]
        scores[ABOUT["suppressed"] + ([] if tokens else [ABOUT["end"]])] = -1
        for index in range(len(tokens) - size + 1 if size else 0):
            if tokens[index : index + size - 1] == tokens[len(tokens) - size + 1 :]:
                scores[tokens[index + size - 1]] = -1
        if (best := int(scores.argmax())) == ABOUT["end"]:
            break
        tokens.append(best)
    if "words" in ABOUT:  # which follow the two special tokens
        text = " ".join(ABOUT["words"][token - 2] for token in tokens)
        return re.sub(ABOUT.get("needless_space", "^$"), "", text)
    if "decode" not in ABOUT:
        from tokenizers import Tokenizer

        ABOUT["decode"] = Tokenizer.from_str(ABOUT["tokenizer"]).decode
    return " ".join(ABOUT["decode"](tokens).split())


def main(read: Callable[[str], Examples], describe: Callable[..., dict[str, Any]]) -> None:
    sys.path.insert(0, str(HERE))
    from common.core.console import printable
    from common.core.errors import UserError

    arguments = [word for word in sys.argv[1:] if word != "--force"]
    if not arguments or arguments[0] in ("-h", "--help"):
        sys.exit(__doc__)
    try:
        for argument in arguments:
            for about, parts in read(argument):
                print(json.dumps(about | describe(*outputs_for(parts))), flush=True)
    except BrokenPipeError:  # its reader, such as `head`, has enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except UserError as error:
        sys.exit(printable(f"Error: {error}"))


if __name__ == "__main__":
    main(read_image, describe_classes)
