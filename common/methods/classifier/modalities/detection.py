"""Telling which modality the data has, and opening it."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from common.audio.files import AUDIO
from common.core.console import flag
from common.core.errors import UserError
from common.core.storage import expand_home
from common.core.urls import is_url
from common.data.files.listing import Unreadable
from common.data.layout.file_tables import NoFiles
from common.data.reading import Reading, ReadOptions, training_reading
from common.data.rows import Kind
from common.data.sources.opening import existing_path, open_source
from common.data.sources.rows_by_split import all_rows
from common.data.tables.formats import TEXT_SUFFIXES
from common.methods.classifier.modalities.audio import AudioModality
from common.methods.classifier.modalities.images import ImageModality
from common.methods.classifier.modalities.interface import Modality
from common.methods.classifier.modalities.series import SeriesModality
from common.methods.classifier.settings import FIXED_NETWORKS, InputSettings
from common.series.io.files import SERIES
from common.vision.data.files import IMAGES, open_image
from common.vision.settings import is_pretrained

LONGEST_TABLE_OF_NUMBERED_FILES = 10_000_000
MODALITIES: dict[str, Callable[..., Modality]] = {
    "series": SeriesModality,
    "images": ImageModality,
    "audio": AudioModality,
}


def open_modality(
    config: InputSettings,
    assets: Mapping[str, Any] | None = None,
) -> Modality:
    """Return the modality of an export's `assets`, else of `--modality`, else of the data."""
    name = assets["modality"] if assets else modality_name(config)
    if name != "series" and config.input_key and not assets:
        raise UserError(f"--input-key is for series, and this data is {name}. Leave it out.")
    is_for_sound = name == "audio" and is_pretrained(config.backbone)
    if name != "images" and config.backbone != "small" and not is_for_sound:
        raise UserError(f"--backbone is for images, and this data is {name}. Leave it out.")
    if name != "audio" and config.encoder != "small":
        raise UserError(f"--encoder is for sounds, and this data is {name}. Leave it out.")
    if name == "series" and config.head == "ridge":
        raise UserError("--head is for images and sounds. For series, give --network fixed.")
    if name != "series" and not assets:
        for setting in ("window", "id_column", "time_column"):
            if getattr(config, setting):
                raise UserError(
                    f"{flag(setting)} is for series, and this data is {name}. Leave it out."
                )
        if config.network in FIXED_NETWORKS:
            raise UserError(f"--network is for series, and this data is {name}. Leave it out.")
    return MODALITIES[name](config, assets)


def modality_name(config: InputSettings) -> str:
    if config.modality != "auto":
        return config.modality
    return _modality_of(config.data, training_reading(config)) if config.data else "series"


def _modality_of(source: str, reading: Reading) -> str:
    """Tell the modality by the kind of most files, or by the first row of a dataset."""
    media = Kind("image", (*IMAGES.suffixes, *AUDIO.suffixes))
    is_downloaded = is_url(source) and not reading.options.stream
    path = existing_path(source, reading) if is_downloaded else expand_home(source)
    try:
        if _is_table_of_numbers(path, reading.options):
            return "series"
        opened = open_source(source, media, reading)
    except UserError as error:
        is_there = path.exists() and not reading.options.stream
        if not is_there or isinstance(error, NoFiles):
            raise
        return "series"  # such as Parquet without a column of files
    if not opened.dataset:
        stems = {f.name.rpartition(".")[0] for f in opened.files if f.suffix in media.suffixes}
        own = (
            f
            for f in opened.files
            if f.suffix in media.suffixes or f.name.rpartition(".")[0] not in stems
        )
        suffixes = Counter(file.suffix for file in own)  # without a text beside each picture
        kinds = {"images": IMAGES, "audio": AUDIO, "series": SERIES}
        counts = {name: sum(suffixes[s] for s in kind.suffixes) for name, kind in kinds.items()}
        return max(counts, key=counts.__getitem__) if any(counts.values()) else "series"
    file = all_rows(opened.dataset)[0].file
    try:
        content = file.read()
    except Unreadable:
        return "series"
    with suppress(Unreadable):
        open_image(content)
        return "images"
    return "images" if file.suffix in IMAGES.suffixes else "audio"


def _is_table_of_numbers(path: Path, options: ReadOptions) -> bool:
    """Whether a file plainly holds series, so that no files need be looked for near it."""
    if not path.is_file() or path.suffix.lower() not in TEXT_SUFFIXES:
        return False
    with path.open("rb") as file:
        start = file.read(100_000).decode(errors="ignore").replace("\0", "")
    lines = start.splitlines()[:20]
    has_names = re.search(
        "|".join(map(re.escape, (*IMAGES.suffixes, *AUDIO.suffixes))), start, re.IGNORECASE
    )
    most = max((len(re.findall(r"[\s,;|\[][+-]?\d*[.,]?\d+", line)) for line in lines), default=0)
    is_long = path.stat().st_size > LONGEST_TABLE_OF_NUMBERED_FILES and most > 1
    return not has_names and not options.file_column and (most > 30 or is_long)
