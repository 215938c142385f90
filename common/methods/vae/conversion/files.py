"""The files of `convert`: finding and checking them all first, then writing each WAV whole."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import soundfile

from common.audio.files import AUDIO, LONGEST_HOURS, decode_audio, stream_audio
from common.core.console import notice
from common.core.errors import LockstepError, UserError, first_few
from common.core.progress import progress
from common.core.storage import expand_home, replacing
from common.data.files.listing import File, Unreadable, list_files
from common.data.reading import Reading
from common.data.rows import files_of_kind
from common.methods.vae.conversion.source_filter import AnyConverter


def convert_files(
    converter: AnyConverter,
    source: Path | Sequence[Path],
    targets: Sequence[Path],
    output: Path,
    reading: Reading,
) -> None:
    """Convert every recording of `source` to the pooled voice of `targets`."""
    paths = [expand_home(path) for path in ([source] if isinstance(source, Path) else source)]
    output = expand_home(output)
    sources = [file for path in dict.fromkeys(paths) for file in _find(path, "--source", reading)]
    references = [
        file for target in targets for file in _find(expand_home(target), "--target", reading)
    ]
    reading.refuse_unused_options()
    outputs = _destinations(paths, sources, output)
    inputs = {Path(file.where).resolve() for file in (*sources, *references)}
    if clash := next((path for path in outputs if path.resolve() in inputs), None):
        raise UserError(f"--output would overwrite the recording {clash}. Choose another.")
    bad = _problems(sources, references, converter.features.sample_rate)
    outputs = [path for file, path in zip(sources, outputs, strict=True) if file.where not in bad]
    sources = [file for file in sources if file.where not in bad]
    references = [file for file in references if file.where not in bad]
    reading.set_aside(bad, has_others=bool(sources and references))

    voice = converter.voice(_reference_mels(references, converter))
    with progress("Converting", len(sources)) as show:
        for done, (file, path) in enumerate(zip(sources, outputs, strict=True), start=1):
            _write(converter, file, voice, path)
            show(done, "files")
    notice(
        f"Wrote {outputs[0]}" if len(outputs) == 1 else f"Wrote {len(outputs):,} files to {output}"
    )


def _find(path: Path, flag: str, reading: Reading) -> list[File]:
    if not path.exists():
        raise UserError(f"{flag} {path} does not exist. Give a recording, or a folder of them.")
    return files_of_kind(path, list_files(path, reading), AUDIO, reading)


def _content(file: File) -> bytes | Path:
    """Return the path of a file on disk, which can be streamed, or a zip member's bytes."""
    return Path(file.where) if Path(file.where).is_file() else file.read()


def _destinations(sources: Sequence[Path], files: list[File], output: Path) -> list[Path]:
    is_one = len(files) == 1 and Path(files[0].where) in sources
    if is_one and output.suffix and not output.is_dir():
        if output.suffix.lower() != ".wav":
            raise UserError(f"--output {output} must end in .wav, or be a folder.")
        return [output]
    if output.is_file() or (output.suffix.lower() == ".wav" and not output.is_dir()):
        raise UserError(f"--output {output} must be a folder for --source {first_few(sources)}.")
    taken: dict[Path, File] = {}
    for file in files:
        name = PurePosixPath(file.name)
        if name.is_absolute() or ".." in name.parts or ":" in name.parts[0][:2]:
            raise UserError(f"{file.where} would be written outside {output}. Rename it.")
        path = output / (name if file.suffix == ".wav" else name.with_suffix(".wav"))
        if taken.setdefault(path, file) is not file:
            raise UserError(
                f"{taken[path].where} and {file.where} would both be {path}. Rename one."
            )
    return list(taken)


def _problems(sources: Sequence[File], references: Sequence[File], rate: int) -> dict[str, str]:
    """Find the files that cannot be used. A source is streamed, so it may have any length."""
    hours = {f.where: math.inf for f in sources} | {f.where: LONGEST_HOURS for f in references}
    problems = {}
    for where, file in {file.where: file for file in (*sources, *references)}.items():
        try:
            for _ in stream_audio(_content(file), rate, hours[where]):
                pass
        except Unreadable as error:
            problems[where] = f"{where} {error}"
    return problems


def _reference_mels(files: Sequence[File], converter: AnyConverter) -> Iterator[np.ndarray]:
    has_sound = False
    for file in files:
        if len(
            mels := converter.sounding(decode_audio(_content(file), converter.features.sample_rate))
        ):
            has_sound = True
            yield mels
    if not has_sound:
        raise UserError(f"--target {files[0].where} is silent. Give a recording of the speaker.")


def _write(converter: AnyConverter, file: File, voice: Any, path: Path) -> None:
    rate = converter.features.sample_rate
    with replacing(path, UserError) as partial:
        partial.touch()  # Python says why a path cannot be written; libsndfile does not
        try:
            with soundfile.SoundFile(partial, "w", rate, 1, "PCM_16", format="WAV") as sound:
                for wave in converter.stream(stream_audio(_content(file), rate), voice):
                    sound.write(wave.clip(-1, 1))
        except soundfile.LibsndfileError as error:
            raise LockstepError(
                f"Cannot write {path}: {error.error_string} Is the disk full?"
            ) from None
