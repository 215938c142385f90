"""What a run has learned from, and what the runs that it started from had: its ancestry.

The digests of single examples lie in the run, and not in `model/`, which people publish.
"""

import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import yaml

from common.core.cache_folder import digest_of_set
from common.core.console import notice
from common.core.storage import read_json, write_file
from common.models.exported import Exported
from common.models.sharing import local_path

FILE = "trained_on.npy"
HELD_OUT = "held_out.npy"
INHERITED_FILE = "inherited.npy"
PRETRAINED_PARTS = ("backbone", "second_backbone", "encoder", "decoder", "model", "base_model")
LOCAL = "local/"
"""With a setting's name, this stands for a model that lay in a folder of the user's."""
HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*")
MOBILENET = "timm/mobilenetv3_large_100.ra_in1k"


@dataclass(frozen=True)
class Ancestry:
    """What a model has from `--init-from`, `--backbone RUN` and `--teacher RUN`."""

    examples: np.ndarray = field(default_factory=lambda: _numbers([]))
    """The examples that any of those runs, or of their own ancestors, learned with labels."""
    data_digests: Sequence[str] = ()
    """A digest of each one's whole data set. That is all which a lone `model/` knows of it."""
    pretrained: Sequence[str] = ()
    """The pretrained models that those runs contain."""
    is_recorded: bool = True
    """Whether each of those runs has a record of its examples."""

    @classmethod
    def of(
        cls, settings: Iterable[tuple[str, Any]], seen: frozenset[Path] = frozenset()
    ) -> "Ancestry":
        """Read the runs that some settings name. A wrong name is reported where it is loaded."""
        values = dict(settings)
        ancestry = cls()
        for name in ("init_from", "backbone", "second_backbone", "teacher"):
            folder = model_of_run(values.get(name))
            if folder and folder not in seen:
                # A classifier learns its teacher's answers, and MoCo only its encoder's features.
                uses_head = name == "init_from" or (name == "teacher" and "labels" in values)
                ancestry |= cls._through(folder, name, uses_head, seen | {folder})
        return ancestry

    @classmethod
    def _through(
        cls, folder: Path, setting: str, uses_head: bool, seen: frozenset[Path]
    ) -> "Ancestry":
        """Return what a model gets from the one in `folder`, which this setting names."""
        about = read_json(folder / "model.json")
        run = folder.parent
        in_run = (run / "run.json").is_file()
        settings = yaml.safe_load(((run if in_run else folder) / "config.yaml").read_bytes())
        if "pretrained" in about:
            ancestry = cls.load(run if in_run else folder, about)
        else:  # of an earlier release, which kept no ancestry
            ancestry = cls.of(settings.items(), seen)
        pretrained = [] if setting == "teacher" else stored_pretrained(folder, about, ancestry)
        ancestry = replace(
            ancestry, pretrained=pretrained, is_recorded=in_run or not ancestry.data_digests
        )
        keeps_encoder = settings.get("freeze_backbone") and not (
            settings.get("lora_rank") or settings.get("tune_blocks")
        )
        has_labels = about.get("learns_labels", about.get("recipe") != "moco")
        # Fixed features of series know no label, and a later run solves its own head on them.
        has_fixed_features = settings.get("network") in ("fixed", "rocket")
        if not has_labels or has_fixed_features or (keeps_encoder and not uses_head):
            return ancestry
        has_record = in_run and (run / FILE).is_file()
        examples = _load(run / FILE) if has_record else _numbers([])
        digests = [about["data_digest"]] if about.get("data_digest") else []
        return ancestry | cls(examples, digests, is_recorded=has_record)

    @classmethod
    def load(cls, run: Path, record: Mapping[str, Any]) -> "Ancestry":
        """Return the ancestry that a run has stored. `record` is its run.json or model.json."""
        digests = record.get("inherited_data", ())
        pretrained = record.get("pretrained", ())
        return cls(
            _load(run / INHERITED_FILE),
            digests,
            pretrained,
            record.get("has_inherited_examples", True),
        )

    def save(self, run: Path) -> None:
        """Write the examples' digests into a run. The rest is `record`."""
        if len(self.examples):
            _save(run / INHERITED_FILE, self.examples)

    @property
    def record(self) -> dict[str, Any]:
        """What run.json and model.json hold of it."""
        return {
            "inherited_data": list(self.data_digests),
            "has_inherited_examples": self.is_recorded,
            "pretrained": list(self.pretrained),
        }

    def __or__(self, other: "Ancestry") -> "Ancestry":
        return Ancestry(
            np.union1d(self.examples, other.examples),
            list(dict.fromkeys([*self.data_digests, *other.data_digests])),
            list(dict.fromkeys([*self.pretrained, *other.pretrained])),
            self.is_recorded and other.is_recorded,
        )

    def has_learned(self, digests: Sequence[str]) -> np.ndarray:
        """Return which of a data set's examples an ancestor has learned with their labels."""
        if not self.is_recorded and digest_of_set(digests) in self.data_digests:
            return np.ones(len(digests), bool)
        if not len(self.examples):
            return np.zeros(len(digests), bool)
        return np.isin(_numbers(digests), self.examples)


def model_of_run(name: object) -> Path | None:
    """Return the folder with the model.json that a setting leads to, if it names a run's model."""
    if not isinstance(name, str) or not name:
        return None
    path = local_path(name).resolve()
    if not path.exists():
        return None
    path = path.parent if path.is_file() else path
    run = path.parent.parent if path.parent.name == "checkpoints" else path
    folders = (run / "model", run, run / ".model-to-be")
    return next((folder for folder in folders if (folder / "model.json").is_file()), None)


def is_hub_id(name: str) -> bool:
    """Whether a name that is being loaded from here is a Hub id, and no folder."""
    return bool(HUB_ID.fullmatch(name)) and not (name.startswith(LOCAL) or Path(name).exists())


def pretrained_parts(
    settings: Mapping[str, Any],
    assets: Mapping[str, Any],
    ancestry: Ancestry,
    is_public: Callable[[str], bool] = is_hub_id,
) -> list[str]:
    """Name the pretrained models within a model: by their Hub ids, or else by placeholders."""
    parts = list(ancestry.pretrained)
    for setting in PRETRAINED_PARTS:
        name = str(settings.get(setting) or "")
        stored = assets.get(setting)
        stored = stored if isinstance(stored, dict) else {}
        while inner := stored.get("adapted") or stored.get("banded"):
            stored = inner
        stored = stored["joined"][0] if "joined" in stored else stored
        model = stored.get("model")
        if stored.get("built_in") == "mobilenet":
            parts.append(MOBILENET)
        elif is_public(name):
            parts.append(name)
        elif isinstance(model, dict) and model.get("model_type") == "timm_wrapper" and not parts:
            is_timms_name = re.fullmatch(r"\w[\w.]*", name) and not Path(name).exists()
            parts.append(f"timm/{name}" if is_timms_name else LOCAL + setting)
        elif (isinstance(model, dict) or "/" in name) and not ancestry.pretrained:
            parts += [] if model_of_run(name) and not model else [LOCAL + setting]
    return list(dict.fromkeys(parts))


def stored_pretrained(folder: Path, about: Mapping[str, Any], ancestry: Ancestry) -> list[str]:
    """Return the pretrained models within a `model/`, even if an earlier release wrote it."""
    if "pretrained" in about:
        return list(about["pretrained"])
    settings = yaml.safe_load((folder / "config.yaml").read_bytes())
    is_public = partial(was_hub_id, folder)
    return pretrained_parts(settings, about.get("assets", {}), ancestry, is_public)


def was_hub_id(folder: Path, name: str) -> bool:
    """Tell a Hub id from a relative path in the settings of an earlier release's `model/`.

    Its card was written where it was trained, and names only the former.
    """
    if not is_hub_id(name):
        return False
    if (card := folder / "README.md").is_file():
        return name in card.read_text(encoding="utf-8", errors="replace")
    return isinstance(huggingface_hub.try_to_load_from_cache(name, "config.json"), str)


def _numbers(digests: Sequence[str]) -> np.ndarray:
    short = (blake2b(digest.encode(errors="replace"), digest_size=8).digest() for digest in digests)
    return np.frombuffer(b"".join(short), "<u8")


def _save(file: Path, numbers: np.ndarray) -> None:
    content = io.BytesIO()
    np.save(content, np.unique(numbers))
    write_file(file, content.getvalue())


def _load(file: Path) -> np.ndarray:
    return np.load(file) if file.is_file() else _numbers([])


def write_digests(file: Path, digests: Sequence[str]) -> None:
    """Store the digests of some examples."""
    _save(file, _numbers(digests))


def _are_in(model_folder: Path, names: Sequence[str], digests: Sequence[str]) -> np.ndarray:
    run = model_folder.resolve().parent
    return np.isin(_numbers(digests), np.concatenate([_load(run / name) for name in names]))


def are_seen(model_folder: Path, digests: Sequence[str]) -> np.ndarray:
    """Return which examples the run was trained, validated or tested on."""
    return _are_in(model_folder, (FILE, HELD_OUT), digests)


def not_trained_on(saved: Exported[Any], digests: Sequence[str]) -> list[int]:
    """Return the examples to score. The training data itself is scored whole, and named so."""
    if not saved.config.group_related:
        return list(range(len(digests)))
    is_known = _are_in(saved.folder, (FILE, INHERITED_FILE), digests)
    if is_known.all():
        notice("The model was trained on all of these, so the figures say nothing of new data.")
        return list(range(len(digests)))
    if is_known.any():
        notice(f"Left out {is_known.sum():,} of {len(digests):,} examples, which were trained on.")
    return np.flatnonzero(~is_known).tolist()
