"""The kinds of data: telling which one the data is, and opening its `Modality`."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from common.audio.files import AUDIO
from common.audio.modality import AudioModality
from common.audio.settings import AudioSettings
from common.core.console import flag
from common.core.errors import UserError
from common.core.storage import expand_home
from common.core.urls import is_url
from common.data.files.listing import Unreadable
from common.data.layout.file_tables import NoFiles
from common.data.reading import Reading, ReadingFlags, training_reading
from common.data.rows import Kind
from common.data.sources.opening import existing_path, open_source
from common.data.sources.rows_by_split import all_rows
from common.data.tables.formats import TEXT_SUFFIXES
from common.encoding.modality import Modality
from common.models.exported import Exported
from common.series.io.files import SERIES
from common.series.modality import SeriesModality
from common.series.settings import FIXED_NETWORKS, SeriesSettings
from common.settings.sections import ADJUSTABLE
from common.vision.files import IMAGES, open_image
from common.vision.modality import ImageModality
from common.vision.settings import FrameSettings, is_pretrained

LONGEST_TABLE_OF_NUMBERED_FILES = 10_000_000
OF_IMAGES = ("second_backbone", "classes", "teacher", "captions", "text_encoder", "attention")
MODALITIES: dict[str, Callable[..., Modality]] = {
    kind.name: kind for kind in (SeriesModality, ImageModality, AudioModality)
}


class ModalitySettings(SeriesSettings, AudioSettings, FrameSettings):
    """The settings of a recipe that takes any kind of data."""

    title = "Data"
    default_modality: ClassVar[str] = "series"
    """That of the demo, and of data whose files do not tell."""

    modality: Annotated[Literal["auto", "series", "images", "audio"], ADJUSTABLE] = "auto"
    """What the data holds. By default its files decide."""


def open_modality(config: Any) -> Modality:
    """Return the modality of `--modality`, else of the data, for settings that have all three."""
    name = modality_name(config)
    _refuse_flags_of_other_kinds(config, name)
    return MODALITIES[name](config, None)


def modality_of(saved: Exported[Any]) -> Any:
    """Return a trained run's modality. Nothing is downloaded, and its encoder has no weights."""
    return saved.once(_restore_modality)


def _restore_modality(saved: Exported[Any]) -> Modality:
    modality = MODALITIES[saved.assets.get("modality", "images")](saved.config, saved.assets)
    modality.assets |= saved.assets
    return modality


def _refuse_flags_of_other_kinds(config: Any, name: str) -> None:
    if name != "series" and config.input_key:
        raise UserError(f"--input-key is for series, and this data is {name}. Leave it out.")
    is_for_sound = name == "audio" and is_pretrained(config.backbone)
    if name != "images" and config.backbone != "small" and not is_for_sound:
        raise UserError(f"--backbone is for images, and this data is {name}. Leave it out.")
    for setting in OF_IMAGES if name != "images" else ():
        if getattr(config, setting, None):
            raise UserError(
                f"{flag(setting)} is for images, and this data is {name}. Leave it out."
            )
    if name != "audio" and config.encoder != "small":
        raise UserError(f"--encoder is for sounds, and this data is {name}. Leave it out.")
    if name == "series" and getattr(config, "head", None) == "ridge":
        raise UserError("--head is for images and sounds. For series, give --network fixed.")
    if name != "series":
        cuts_sounds = name == "audio" and getattr(config, "labels", None) == "normal"
        for setting in ("window", "id_column", "time_column"):
            if getattr(config, setting) and not (cuts_sounds and setting == "window"):
                raise UserError(
                    f"{flag(setting)} is for series, and this data is {name}. Leave it out."
                )
        if config.network in FIXED_NETWORKS:
            raise UserError(f"--network is for series, and this data is {name}. Leave it out.")


def modality_name(config: Any) -> str:
    """Return `--modality`, or else what the data holds."""
    if config.modality != "auto":
        return config.modality
    found = _detect(config.data, training_reading(config)) if config.data else None
    return found or config.default_modality


def _detect(source: str, reading: Reading) -> str | None:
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
        files = (
            f
            for f in opened.files
            if f.suffix in media.suffixes or f.name.rpartition(".")[0] not in stems
        )
        suffixes = Counter(file.suffix for file in files)  # without a text beside each picture
        kinds = {"images": IMAGES, "audio": AUDIO, "series": SERIES}
        counts = {name: sum(suffixes[s] for s in kind.suffixes) for name, kind in kinds.items()}
        return max(counts, key=counts.__getitem__) if any(counts.values()) else None
    file = all_rows(opened.dataset)[0].file
    try:
        content = file.read()
    except Unreadable:
        return None
    with suppress(Unreadable):
        open_image(content)
        return "images"
    return "images" if file.suffix in IMAGES.suffixes else "audio"


def _is_table_of_numbers(path: Path, options: ReadingFlags) -> bool:
    """Whether a file plainly holds series, so that no files need be looked for near it."""
    if not path.is_file() or path.suffix.lower() not in TEXT_SUFFIXES:
        return False
    with path.open("rb") as file:
        start = file.read(100_000).decode(errors="ignore").replace("\0", "")
    lines = start.splitlines()[:20]
    has_names = re.search(
        "|".join(map(re.escape, (*IMAGES.suffixes, *AUDIO.suffixes))), start, re.IGNORECASE
    )
    limit = max((len(re.findall(r"[\s,;|\[][+-]?\d*[.,]?\d+", line)) for line in lines), default=0)
    is_long = path.stat().st_size > LONGEST_TABLE_OF_NUMBERED_FILES and limit > 1
    return not has_names and not options.file_column and (limit > 30 or is_long)
