"""The files of `convert`: finding and checking them all first, then writing each WAV whole."""

import math
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import soundfile

from common.audio.files import AUDIO, LONGEST_HOURS, own_blocks
from common.core.console import notice
from common.core.errors import LockstepError, UserError, first_few
from common.core.outputs import Outputs
from common.core.progress import progress
from common.core.storage import expand_home
from common.data.files.listing import File, Unreadable, list_files
from common.data.reading import Reading
from common.data.rows import files_of_kind
from common.methods.vae.conversion.converter import (
    SUFFIX,
    Conversion,
    Converter,
    Voice,
    check_rate,
    decode_voice,
    encode_voice,
    target_pieces,
)
from common.methods.vae.conversion.pitch import PitchControl


def convert_files(
    converter: Converter,
    sources: Sequence[Path],
    targets: Sequence[Path],
    output: Path,
    reading: Reading,
    outputs: Outputs,
    control: PitchControl,
    sample_rate: int | None,
) -> None:
    """Convert every recording of `sources` to the pooled voice of `targets`."""
    check_rate(sample_rate)
    paths = [expand_home(path) for path in sources]
    output = expand_home(output)
    files = [file for path in dict.fromkeys(paths) for file in _find(path, "--source", reading)]
    voice = _stored_voice(converter, targets)
    references = [] if voice else _references(targets, reading)
    reading.refuse_unused_options()
    outputs.protect((file.where for file in (*files, *references)), "a recording that is read")
    destinations = _claim_destinations(paths, files, output, outputs)
    bad = _problems(files, math.inf) | _problems(references, LONGEST_HOURS)
    jobs = [
        (file, path)
        for file, path in zip(files, destinations, strict=True)
        if file.where not in bad
    ]
    references = [file for file in references if file.where not in bad]
    reading.set_aside(bad, has_others=bool(jobs and (voice or references)))

    voice = voice or _voice_of(converter, references)
    with progress("Converting", len(jobs)) as show:
        for done, (file, path) in enumerate(jobs, start=1):
            _write(converter.convert(_content(file), voice, control, sample_rate), path, outputs)
            show(done, "files")
    notice(f"Wrote {jobs[0][1]}" if len(jobs) == 1 else f"Wrote {len(jobs):,} files to {output}")


def prepare_file(
    converter: Converter, targets: Sequence[Path], output: Path, reading: Reading, outputs: Outputs
) -> None:
    """Save the pooled voice of `targets`."""
    output = expand_home(output)
    if output.suffix != SUFFIX:
        raise UserError(f"--output {output} must end in {SUFFIX}.")
    outputs.file(output, SUFFIX)
    references = _references(targets, reading)
    reading.refuse_unused_options()
    bad = _problems(references, LONGEST_HOURS)
    references = [file for file in references if file.where not in bad]
    reading.set_aside(bad, has_others=bool(references))
    content = encode_voice(_voice_of(converter, references), converter.model)
    outputs.write(output, content)
    notice(f"Wrote {output}, of {len(content) / 1e6:.1f} MB. Give it to `convert` as --target.")


def _stored_voice(converter: Converter, targets: Sequence[Path]) -> Voice | None:
    stored = [expand_home(path) for path in targets if path.suffix == SUFFIX]
    if not (stored and stored[0].is_file()):
        return None
    if len(targets) > 1:
        raise UserError(f"--target {stored[0]} is a prepared voice, and takes no other --target.")
    return decode_voice(stored[0].read_bytes(), f"--target {stored[0]}", converter.model)


def _references(targets: Sequence[Path], reading: Reading) -> list[File]:
    return [file for path in targets for file in _find(expand_home(path), "--target", reading)]


def _voice_of(converter: Converter, files: Sequence[File]) -> Voice:
    pieces = (piece for file in files for piece in target_pieces(_content(file)))
    return converter.prepare(pieces, f"--target {first_few([file.where for file in files], 1)}")


def _find(path: Path, flag: str, reading: Reading) -> list[File]:
    if not path.exists():
        raise UserError(f"{flag} {path} does not exist. Give a recording, or a folder of them.")
    return files_of_kind(path, list_files(path, reading), AUDIO, reading)


def _content(file: File) -> bytes | Path:
    """Return the path of a file on disk, which can be streamed, or a zip member's bytes."""
    return Path(file.where) if Path(file.where).is_file() else file.read()


def _claim_destinations(
    sources: Sequence[Path], files: list[File], output: Path, outputs: Outputs
) -> list[Path]:
    is_one = len(files) == 1 and Path(files[0].where) in sources
    if is_one and output.suffix and not output.is_dir():
        if output.suffix.lower() != ".wav":
            raise UserError(f"--output {output} must end in .wav, or be a folder.")
        return [outputs.file(output, ".wav")]
    if output.is_file() or (output.suffix.lower() == ".wav" and not output.is_dir()):
        raise UserError(f"--output {output} must be a folder for --source {first_few(sources)}.")
    destinations = []
    for file in files:
        name = PurePosixPath(file.name)
        if name.is_absolute() or ".." in name.parts or ":" in name.parts[0][:2]:
            raise UserError(f"{file.where} would be written outside {output}. Rename it.")
        path = output / (name if file.suffix == ".wav" else name.with_suffix(".wav"))
        destinations.append(outputs.claim(path, file.where))
    return destinations


def _problems(files: Sequence[File], max_hours: float) -> dict[str, str]:
    """Find the files that cannot be used."""
    problems = {}
    for file in files:
        try:
            if not sum(len(block) for block, _ in own_blocks(_content(file), max_hours)):
                raise Unreadable("holds no samples")
        except Unreadable as error:
            problems[file.where] = f"{file.where} {error}"
    return problems


def _write(conversion: Conversion, path: Path, outputs: Outputs) -> None:
    with outputs.writing(path) as partial:
        partial.touch()  # Python says why a path cannot be written; libsndfile does not
        try:
            conversion.write(partial)
        except soundfile.LibsndfileError as error:
            raise LockstepError(
                f"Cannot write {path}: {error.error_string} Is the disk full?"
            ) from None
