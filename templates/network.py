"""Prints the network's outputs as one JSON object for each example.

    python predict.py FILE...

A FILE is an .npz with an array for each input, or an .npy where there is only one. The first axis
counts the examples, and may be left out for a single one. about.json lists the inputs.
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime

HERE = Path(__file__).parent
INPUTS = json.loads((HERE / "about.json").read_text(encoding="utf-8"))["inputs"]
GRAPH = onnxruntime.InferenceSession(HERE / "model.onnx")


def read(path: str) -> dict[str, np.ndarray]:
    stored = np.load(path)
    arrays = {}
    for entry in INPUTS:
        array = stored if isinstance(stored, np.ndarray) else stored[entry["name"]]
        array = array[None] if list(array.shape) == entry["shape"] else array
        if list(array.shape[1:]) != entry["shape"]:
            raise ValueError(
                f"{entry['name']} is {array.shape}, and an example is {entry['shape']}"
            )
        arrays[entry["name"]] = array.astype(entry["dtype"])
    return arrays


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] in ("-h", "--help"):
        sys.exit(__doc__)
    names = [node.name for node in GRAPH.get_outputs()]
    for path in sys.argv[1:]:
        try:
            arrays = read(path)
        except (OSError, ValueError, KeyError, EOFError) as error:
            sys.exit(f"Error: {path!r} cannot be read: {error!r}")
        for row, outputs in enumerate(zip(*GRAPH.run(None, arrays), strict=True)):
            values = {name: output.tolist() for name, output in zip(names, outputs, strict=True)}
            print(json.dumps({"name": path, "row": row} | values), flush=True)


if __name__ == "__main__":
    main()
