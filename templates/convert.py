"""Says a recording's words in another voice. Use only voices whose owners agree.

Lockstep's own code for that lies beside this script, and runs the graphs as about.json says.
"""

import json
import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

HERE = Path(__file__).parent


class Network:
    def __init__(self, file: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # numpy works too
        self.session = onnxruntime.InferenceSession(file, options)

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        names = [node.name for node in self.session.get_inputs()]
        return self.session.run(None, dict(zip(names, inputs, strict=True)))


def load_converter() -> Any:
    from common.methods.vae.conversion.converter import Converter

    about = json.loads((HERE / "about.json").read_text(encoding="utf-8"))
    return Converter.of(about, {name: Network(HERE / f"{name}.onnx") for name in about["graphs"]})


def main() -> None:
    sys.path.insert(0, str(HERE))
    from common.core.console import printable
    from common.core.errors import LockstepError
    from common.core.outputs import OVERWRITE_HELP, Outputs
    from common.data.reading import Reading
    from common.methods.vae.conversion.converter import SUFFIX
    from common.methods.vae.conversion.files import convert_files, prepare_file
    from common.methods.vae.conversion.pitch import PitchControl

    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--source", type=Path, action="append", help="What to say: a recording or a folder.")
    add("--target", type=Path, action="append", required=True, help=f"Recordings, or a {SUFFIX}.")
    add(
        "--output",
        type=Path,
        required=True,
        help=f"A .wav or a folder. With no source, a {SUFFIX}.",
    )
    add("--pitch-shift", type=float, default=0, help="Move the pitch by so many semitones.")
    add("--keep-melody", action="store_true", help="Keep the source's notes, as for singing.")
    add("--sample-rate", type=int, help="The output's rate in hertz. By default each source's.")
    add("--overwrite", action="store_true", help=OVERWRITE_HELP)
    given = parser.parse_args()
    outputs = Outputs(given.overwrite)
    if not given.source and given.output.suffix != SUFFIX:
        parser.error("the following arguments are required: --source")
    try:
        if given.source:
            control = PitchControl(given.pitch_shift, given.keep_melody)
            files = given.source, given.target, given.output
            convert_files(load_converter(), *files, Reading(), outputs, control, given.sample_rate)
        else:
            prepare_file(load_converter(), given.target, given.output, Reading(), outputs)
    except LockstepError as error:
        sys.exit(printable(f"Error: {error}"))


if __name__ == "__main__":
    main()
