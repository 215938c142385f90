"""The VAE's commands: `convert`, `prepare` and `evaluate`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
from typer import Option

from common.core.evaluation import print_metrics
from common.core.outputs import Outputs
from common.data.reading import Reading
from common.methods.vae.architectures import BEST, open_converter
from common.methods.vae.conversion.files import convert_files, prepare_file
from common.methods.vae.conversion.pitch import PitchControl
from common.methods.vae.evaluation.assessment import Losses, assess, judge
from common.methods.vae.settings import make_speech_reader
from common.models.exported import Exported


def convert(
    saved: Exported[Any],
    reading: Reading,
    outputs: Outputs,
    source: Annotated[list[Path], Option(help="What to say: a recording or a folder. May repeat.")],
    target: Annotated[
        list[Path], Option(help="The voice: recordings or folders, or a .voice file.")
    ],
    output: Annotated[Path, Option(help="A .wav file, or a folder for a folder of sources.")],
    pitch_shift: Annotated[float, Option(help="Move the pitch by so many semitones.")] = 0,
    keep_melody: Annotated[
        bool, Option("--keep-melody", help="Keep the source's notes, as for singing.")
    ] = False,
    sample_rate: Annotated[
        int | None, Option(help="The output's rate in hertz. By default each source's.")
    ] = None,
    vocoder: Annotated[
        str, Option(help="Or griffin-lim, or a SpeechT5 HiFi-GAN's Hub id or folder.")
    ] = BEST,
) -> None:
    """Say the source's words in the target's voice."""
    control = PitchControl(pitch_shift, keep_melody)
    converter = open_converter(saved, vocoder)
    convert_files(converter, source, target, output, reading, outputs, control, sample_rate)


def prepare(
    saved: Exported[Any],
    reading: Reading,
    outputs: Outputs,
    target: Annotated[list[Path], Option(help="The voice: a recording or a folder. May repeat.")],
    output: Annotated[Path, Option(help="A .voice file.")],
) -> None:
    """Save a target as a small file, with which conversions start at once."""
    prepare_file(open_converter(saved), target, output, reading, outputs)


def make_commands(losses: Losses) -> tuple[Callable[..., None], ...]:
    """Return the commands of a script with these losses."""

    def evaluate(
        saved: Exported[Any],
        reading: Reading,
        data: Annotated[str, Option(help="Recordings of two or more speakers, as for training.")],
        speaker_column: Annotated[
            str | None, Option(help="The column that names the speaker.")
        ] = None,
        words_column: Annotated[
            str | None, Option(help="The column that labels what is said.")
        ] = None,
        pairs: Annotated[int, Option(min=0, help="How many conversions to judge.")] = 500,
        word_judge: Annotated[
            str | None, Option(help="As for training, whose is the default.")
        ] = None,
        speaker_judge: Annotated[str | None, Option(help="As for training.")] = None,
    ) -> None:
        """Print the loss, and how well conversion works, as JSON."""
        judges = {"word_judge": word_judge, "speaker_judge": speaker_judge}
        changes = {"pairs": pairs} | {name: value for name, value in judges.items() if value}
        config = saved.config.model_copy(update=changes)
        reader = make_speech_reader(config, reading).for_other_data(speaker_column, words_column)
        speech = reader.read(data)
        reading.refuse_unused_options()
        model = saved.model
        with torch.no_grad():
            report = assess(config, losses, model, saved.evaluator, speech)
            print_metrics(report | judge(config, model, saved.evaluator, speech))

    return convert, prepare, evaluate
