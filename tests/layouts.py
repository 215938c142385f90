"""Miniatures of published data sets' layouts, and of inputs from public bug reports.

Every builder writes generated content into an empty folder and returns a `Case`: the recipe, the
flags, and what a right reading finds in each split, as (examples, classes). For `vae` the classes
are speakers, and for `captioning` they are captions.

Data without a validation split of its own gets `--val-fraction 0`, so that nothing is held out.
A builder named `*_adapted` holds the same data after a user has moved or renamed its table.
"""

import csv
import io
import json
import re
import tarfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

Counts = dict[str, tuple[int, int]]


@dataclass(frozen=True)
class Case:
    recipe: str
    flags: list[str]
    expected: Counts
    also_right: Sequence[Counts] = ()
    """Other readings that can be defended, such as one that keeps both microphones."""


CASES: dict[str, Callable[[Path], Case]] = {}


def case(build: Callable[[Path], Case]) -> Callable[[Path], Case]:
    CASES[build.__name__] = build
    return build


def expect(recipe: str, data: Path, *flags: str, also: Sequence[Counts] = (), **splits) -> Case:
    keep_all = [] if "val" in splits else ["--val-fraction", "0"]
    return Case(recipe, ["--data", str(data), *flags, *keep_all], splits, also)


# Generated content. It depends on a file's last three path parts, so no two files are alike.


def noise(path: Path) -> np.random.Generator:
    path.parent.mkdir(parents=True, exist_ok=True)
    return np.random.default_rng(zlib.crc32("/".join(path.parts[-3:]).encode()))


def sound(path: Path, seconds: float = 0.6, rate: int = 16_000, channels: int = 1) -> None:
    rng, time = noise(path), np.arange(round(seconds * rate)) / rate
    pitch = rng.uniform(90, 260)
    wave = sum(np.sin(2 * np.pi * pitch * n * time) / n for n in range(1, 6)) / 6
    soundfile.write(path, wave[:, None] + rng.normal(0, 0.01, (len(time), channels)), rate)


def picture(path: Path) -> None:
    coarse = noise(path).integers(0, 256, (4, 4, 3), np.uint8)
    Image.fromarray(coarse).resize((32, 32)).save(path)


def text(path: Path, lines: Iterable[object] = ("About this data.",)) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")


def table(path: Path, header: str, rows: Iterable[Sequence], encoding="utf-8", sep=",") -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=sep).writerows([header.split(","), *rows])


def sentence(number: int) -> str:
    things, acts = ("A dog", "Rain", "An engine", "A bell"), ("starts", "fades", "goes on")
    return f"{things[number % 4]} {acts[number % 3]}, and then it is quiet."


# Speech


@case
def vctk(root: Path) -> Case:
    """VCTK 0.92: two microphones for each utterance; p280 has one, and p315 has no text."""
    for speaker, take in product(("p225", "p280", "p315", "s5"), range(1, 6)):
        stem = f"{speaker}/{speaker}_{take:03}"
        for mic in (1,) if speaker == "p280" else (1, 2):
            sound(root / f"wav48_silence_trimmed/{stem}_mic{mic}.flac", rate=48_000)
        if speaker != "p315":
            text(root / f"txt/{stem}.txt")
    for name in ("speaker-info.txt", "update.txt", "wav48_silence_trimmed/log.txt"):
        text(root / name)
    return expect("vae", root, train=(35, 4), also=[{"train": (20, 4)}])


def _libri(root: Path, subsets: dict[str, Sequence[int]], is_tts: bool = False) -> None:
    for subset, speakers in subsets.items():
        for speaker, chapter, take in product(speakers, (1201, 1202), range(2)):
            folder = root / f"{subset}/{speaker}/{chapter}"
            if is_tts:
                stem = f"{speaker}_{chapter}_{take:06}_000000"
                sound(folder / f"{stem}.wav", rate=24_000)
                text(folder / f"{stem}.normalized.txt")
                text(folder / f"{speaker}_{chapter}.trans.tsv", [f"{stem}\tSo.\tSo."])
            else:
                sound(folder / f"{speaker}-{chapter}-{take:04}.flac")
                text(folder / f"{speaker}-{chapter}.trans.txt")
    for name in ("SPEAKERS", "CHAPTERS", "BOOKS", "README"):
        text(root / f"{name}.{'txt' if is_tts else 'TXT'}")


@case
def librispeech_one_subset(root: Path) -> Case:
    _libri(root / "LibriSpeech", {"train-clean-100": (19, 26, 27)})
    return expect("vae", root / "LibriSpeech", train=(12, 3))


@case
def librispeech_subsets(root: Path) -> Case:
    """The archives all unpack into the same folder."""
    subsets = {"train-clean-100": (19, 26, 27), "dev-clean": (84, 174), "test-clean": (61, 121)}
    _libri(root / "LibriSpeech", subsets)
    return expect("vae", root / "LibriSpeech", train=(12, 3), val=(8, 2), test=(8, 2))


VOICE_COLUMNS = [
    "client_id",
    "path",
    "sentence_id",
    "sentence",
    "sentence_domain",
    "up_votes",
    "down_votes",
    "age",
    "gender",
    "accents",
    "variant",
    "locale",
    "segment",
]


def _common_voice(root: Path, prefix: str = "", quoted: Sequence[int] = ()) -> list[str]:
    """24 clips of 6 speakers. The tables are joined by tabs, and nothing is ever escaped."""
    lines = ["\t".join(VOICE_COLUMNS)]
    for n in range(24):
        name = f"common_voice_en_{1000 + n}.mp3"
        sound(root / "clips" / name, rate=32_000)
        said = '"' * (n in quoted) + sentence(n)
        cells = [f"{n // 4:x}f" * 64, prefix + name, f"{n:064x}", said, "", "2", "0", *[""] * 4]
        lines.append("\t".join([*cells, "en", ""]))
    return lines


@case
def common_voice(root: Path) -> Case:
    head, *rows = _common_voice(root / "en")
    parts = {"train": rows[:12], "dev": rows[12:16], "test": rows[16:20], "validated": rows[:20]}
    for name, own in (parts | {"invalidated": rows[20:22], "other": rows[22:]}).items():
        text(root / f"en/{name}.tsv", [head, *own])
    return expect("vae", root / "en", train=(12, 3), val=(4, 1), test=(4, 1))


@case
def common_voice_table_as_data(root: Path) -> Case:
    common_voice(root)
    return expect("vae", root / "en/validated.tsv", train=(20, 5))


@case
def common_voice_adapted(root: Path) -> Case:
    """validated.tsv copied into clips/ as metadata.tsv. The 4 rejected clips have no row."""
    text(root / "clips/metadata.tsv", _common_voice(root)[:21])
    return expect("vae", root / "clips", train=(20, 5), also=[{"train": (24, 5)}])


# Sounds with classes


def _esc50(root: Path, listing: str) -> None:
    rows = []
    classes = ((0, "dog"), (14, "chirping_birds"), (36, "vacuum_cleaner"))
    for fold, (target, category) in product(range(1, 6), classes):
        source = 100_000 + 100 * fold + target
        sound(root / "audio" / (name := f"{fold}-{source}-A-{target}.wav"), rate=44_100)
        rows.append((name, fold, target, category, target == 0, source, "A"))
    table(root / listing, "filename,fold,target,category,esc10,src_file,take", rows)
    picture(root / "esc50.gif")
    text(root / "README.md")


@case
def esc50(root: Path) -> Case:
    _esc50(root, "meta/esc50.csv")
    return expect("classifier", root, "--label-key", "category", train=(15, 3))


@case
def esc50_table_as_data(root: Path) -> Case:
    _esc50(root, "meta/esc50.csv")
    return expect("classifier", root / "meta/esc50.csv", train=(15, 3))


@case
def esc50_adapted(root: Path) -> Case:
    _esc50(root, "audio/metadata.csv")
    return expect("classifier", root, train=(15, 3))


def _urbansound(root: Path, listing: str) -> None:
    rows = []
    classes = ((2, "children_playing"), (3, "dog_bark"), (8, "siren"))
    for fold, (number, name) in product(range(1, 11), classes):
        file = f"{1000 * fold + number}-{number}-0-0.wav"
        sound(root / f"audio/fold{fold}/{file}", rate=44_100, channels=2)
        rows.append((file, 1000 * fold + number, 0.0, 0.6, 1, fold, number, name))
    table(root / listing, "slice_file_name,fsID,start,end,salience,fold,classID,class", rows)
    text(root / "UrbanSound8K_README.txt")


@case
def urbansound8k(root: Path) -> Case:
    _urbansound(root, "metadata/UrbanSound8K.csv")
    return expect("classifier", root, train=(30, 3))


@case
def urbansound8k_adapted(root: Path) -> Case:
    """The table names a file without its fold's folder."""
    _urbansound(root, "audio/metadata.csv")
    return expect("classifier", root, "--file-column", "slice_file_name", train=(30, 3))


@case
def speech_commands(root: Path) -> Case:
    """Two lists of paths give the splits, by speaker. The noise is not a word."""
    names = [f"{word}/{n:08x}_nohash_0.wav" for n in range(8) for word in ("yes", "no", "up")]
    for name in names:
        sound(root / name)
    for name in ("white_noise", "running_tap"):
        sound(root / f"_background_noise_/{name}.wav", seconds=8)
    text(root / "_background_noise_/README.md")
    text(root / "validation_list.txt", names[12:18])
    text(root / "testing_list.txt", names[18:])
    return expect("classifier", root, train=(12, 3), val=(6, 3), test=(6, 3))


# Images


def _kaggle(root: Path, train: str, test: str, listing: str) -> None:
    rows = [(f"{n:04x}ab", ("beagle", "pug", "husky")[n % 3]) for n in range(18)]
    for n, (name, _) in enumerate(rows):
        picture(root / (train if n < 12 else test) / f"{name}.jpg")
    table(root / listing, "id,label", rows[:12])
    table(root / "sample_submission.csv", "id,label", [(name, "pug") for name, _ in rows[12:]])


@case
def kaggle_train_csv(root: Path) -> Case:
    _kaggle(root, "train", "test", "train.csv")
    return expect("classifier", root, train=(12, 3))


@case
def kaggle_adapted(root: Path) -> Case:
    """The table as train/metadata.csv. Its ids still have no suffix."""
    _kaggle(root, "train", "test", "train/metadata.csv")
    return expect("classifier", root / "train", "--file-column", "id", train=(12, 3))


@case
def kaggle_unlabelled_test(root: Path) -> Case:
    for n in range(12):
        picture(root / f"train/{('oak', 'elm', 'ash')[n % 3]}/{n}.png")
        picture(root / f"test/{n}.png")
    return expect("classifier", root, train=(12, 3))


@case
def cub(root: Path) -> Case:
    """CUB-200-2011. Lists without headers are joined by an image's number."""
    birds = [f"{n:03}.Bird_{n}" for n in range(1, 5)]
    names = [f"{bird}/{bird[4:]}_{n:04}_77.jpg" for bird in birds for n in range(6)]
    for name in names:
        picture(root / "images" / name)
    text(root / "images.txt", (f"{n + 1} {name}" for n, name in enumerate(names)))
    text(root / "classes.txt", (f"{n + 1} {bird}" for n, bird in enumerate(birds)))
    text(root / "image_class_labels.txt", (f"{n + 1} {n // 6 + 1}" for n in range(24)))
    text(root / "train_test_split.txt", (f"{n + 1} {n % 2}" for n in range(24)))
    return expect("classifier", root, train=(12, 4), test=(12, 4))


@case
def cub_retrieval(root: Path) -> Case:
    """Metric learning parts CUB by class and not by its list, so the whole set is right."""
    cub(root)
    return expect("retrieval", root, train=(24, 4))


def _products(root: Path) -> list[tuple[int, int, str]]:
    """(product, kind, path): 10 products in 2 folders, 3 pictures of each."""
    rows = []
    for item, view in product(range(1, 11), range(3)):
        path = f"{('bicycle', 'kettle')[item % 2]}_final/{111_000_000 + item}_{view}.JPG"
        picture(root / path)
        rows.append((item, item % 2 + 1, path))
    return rows


@case
def stanford_online_products(root: Path) -> Case:
    lines = [" ".join(map(str, (n, *row))) for n, row in enumerate(_products(root), 1)]
    for name, own in (("train", lines[:18]), ("test", lines[18:]), ("info", lines)):
        text(root / f"Ebay_{name}.txt", ["image_id class_id super_class_id path", *own])
    return expect("retrieval", root, train=(18, 6), test=(12, 4))


def _oml(root: Path, listing: str, base: Path) -> Case:
    rows = [
        (item, base / path, *(("train", "", "") if item <= 6 else ("validation", True, True)), kind)
        for item, kind, path in _products(root)
    ]
    table(root / listing, "label,path,split,is_query,is_gallery,category", rows)
    return expect("retrieval", root, train=(18, 6), val=(12, 4))


@case
def open_metric_learning(root: Path) -> Case:
    return _oml(root, "df.csv", Path())


@case
def open_metric_learning_adapted(root: Path) -> Case:
    return _oml(root, "metadata.csv", Path())


@case
def open_metric_learning_absolute_adapted(root: Path) -> Case:
    """Its converters put the data set's root before each path."""
    return _oml(root, "metadata.csv", root.resolve())


def _omniglot(root: Path, alphabets: Sequence[str]) -> None:
    for alphabet, character, drawer in product(alphabets, range(1, 5), range(1, 4)):
        picture(root / f"{alphabet}/character{character:02}/{character:04}_{drawer:02}.png")


@case
def omniglot(root: Path) -> Case:
    """A class is a character of an alphabet. Every alphabet has a character01."""
    _omniglot(root / "images_background", ("Greek", "Latin", "Korean"))
    return expect("retrieval", root / "images_background", train=(36, 12))


@case
def webdataset(root: Path) -> Case:
    for shard in range(2):
        rng = noise(path := root / f"pets-train-{shard:06}.tar")
        with tarfile.open(path, "w") as archive:
            for n in range(6):
                image = io.BytesIO()
                Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(image, "JPEG")
                for suffix, content in (("jpg", image.getvalue()), ("cls", b"%d" % (n % 3))):
                    member = tarfile.TarInfo(f"{shard}{n:05}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    return expect("classifier", root, train=(12, 3))


@case
def webdataset_one_shard(root: Path) -> Case:
    webdataset(root)
    return expect("moco", root / "pets-train-000000.tar", train=(6, 3), also=[{"train": (6, 0)}])


def _roboflow(root: Path, listing: str, *flags: str) -> Case:
    for split, count in (("train", 12), ("valid", 6), ("test", 3)):
        names = [f"item{n}_jpg.rf.{zlib.crc32(split.encode()) + n:032x}.jpg" for n in range(count)]
        for name in names:
            picture(root / split / name)
        rows = [(name, *np.eye(3, dtype=int)[n % 3]) for n, name in enumerate(names)]
        table(root / split / listing, "filename,glass,metal,paper", rows)
    text(root / "README.roboflow.txt")
    return expect("classifier", root, *flags, train=(12, 3), val=(6, 3), test=(3, 3))


@case
def roboflow(root: Path) -> Case:
    return _roboflow(root, "_classes.csv")


@case
def roboflow_adapted(root: Path) -> Case:
    return _roboflow(root, "metadata.csv", "--label-key", "glass,metal,paper")


# Series


def _heartbeats(path: Path, labels: Sequence[int]) -> None:
    """187 values in [0, 1] that start at the peak, often at exactly 1, then zeros and the class."""
    rng = noise(path)
    beats = rng.uniform(0, 0.6, (len(labels), 187)).astype(np.float32)
    beats[:, 0] = np.minimum(1, rng.uniform(0.75, 1.25, len(labels))).round(2)
    beats[:, 130:] = 0
    np.savetxt(path, np.c_[beats, labels], delimiter=",")


def _kaggle_heartbeat(root: Path) -> None:
    _heartbeats(root / "mitbih_train.csv", np.repeat(range(5), 20))
    _heartbeats(root / "mitbih_test.csv", np.repeat(range(5), 6))
    _heartbeats(root / "ptbdb_normal.csv", [0] * 10)
    _heartbeats(root / "ptbdb_abnormal.csv", [1] * 10)


@case
def mitbih(root: Path) -> Case:
    _kaggle_heartbeat(root)
    return expect("classifier", root / "mitbih_train.csv", train=(100, 5))


@case
def mitbih_label_last(root: Path) -> Case:
    _kaggle_heartbeat(root)
    flags = "--test-data", str(root / "mitbih_test.csv"), "--label-key", "last"
    return expect("classifier", root / "mitbih_train.csv", *flags, train=(100, 5), test=(30, 5))


# Captions

CLOTHO = dict(train=(6, 30), val=(3, 15), test=(3, 15))


def _clotho(audio: Path, tables: Path, odd: Sequence[str] = ()) -> None:
    """One name is in two splits, and the tables of licences are ISO-8859-1, as in Clotho 2.1."""
    splits = {"development": 6, "validation": 3, "evaluation": 3}
    for split, count in splits.items():
        names = [f"{split[0]}, take {n}.wav" for n in range(count)]
        names[-1] = names[-1] if split == "evaluation" else "City w_ Car_1-2.wav"
        if split == "development":
            names[: len(odd)] = odd
        for name in names:
            sound(audio / split / name, rate=44_100)
        header = "file_name," + ",".join(f"caption_{n}" for n in range(1, 6))
        rows = [(name, *map(sentence, range(n, n + 5))) for n, name in enumerate(names)]
        table(tables / f"clotho_captions_{split}.csv", header, rows)
        header = "file_name,keywords,sound_id,sound_link,start_end_samples,manufacturer,license"
        rows = [(name, "café;rue", 1, "", "[0, 9]", "Atelier", "CC0") for name in names]
        table(tables / f"clotho_metadata_{split}.csv", header, rows, "latin-1")


@case
def clotho(root: Path) -> Case:
    _clotho(root, root)
    return expect("captioning", root, **CLOTHO)


@case
def clotho_leading_spaces(root: Path) -> Case:
    """felixgontier/dcase-2023-baseline#1: names start with a space, on disk and in the CSV."""
    _clotho(root, root, (" quiet street.wav", " kettle.wav", " wind at night.wav"))
    return expect("captioning", root, **CLOTHO)


@case
def clotho_from_aac_datasets(root: Path) -> Case:
    """Its tree with the challenge's clips, which have no captions."""
    audio, tables = root / "clotho_audio_files", root / "clotho_csv_files"
    _clotho(audio, tables)
    for folder, n in product(("test", "clotho_analysis"), range(2)):
        sound(audio / f"{folder}/{folder}_{n:04}.wav")
    rows = [(f"test_{n:04}.wav", "[0, 9]", "", "CC0") for n in range(2)]
    header = "file_name,start_end_samples,manufacturer,license"
    table(tables / "clotho_metadata_test.csv", header, rows, "latin-1", ";")
    return expect("captioning", root, **CLOTHO)


def _audiocaps(audio: Path, tables: Path, name: str) -> None:
    """Ids may start with - or Y. The last video of each split could not be downloaded."""
    for split, count, captions in (("train", 7, 1), ("val", 4, 5), ("test", 4, 5)):
        videos = [(f"{'-Y_a'[n % 4]}{split:x<6}{n:04}", 10 * n) for n in range(count)]
        for video, start in videos[:-1]:
            sound(audio / split / name.format(video, start), rate=32_000)
        rows = [(n, *v, sentence(n)) for n, (_, v) in enumerate(product(range(captions), videos))]
        table(tables / f"{split}.csv", "audiocap_id,youtube_id,start_time,caption", rows)


@case
def audiocaps(root: Path) -> Case:
    _audiocaps(root, root, "Y{}.wav")
    return expect("captioning", root, train=(6, 6), val=(3, 15), test=(3, 15))


@case
def audiocaps_from_aac_datasets(root: Path) -> Case:
    _audiocaps(root / "audio_32000Hz", root / "csv_files_v1", "{}_{}.flac")
    return expect("captioning", root, train=(6, 6), val=(3, 15), test=(3, 15))


@case
def wavcaps(root: Path) -> Case:
    """AudioSet's ids end in .wav, though the files are FLAC."""
    for source, short, id_ in (("SoundBible", "sb", "22{}"), ("AudioSet_SL", "as", "Yabc{}.wav")):
        data = [{"id": id_.format(n), "caption": sentence(n), "duration": 0.6} for n in range(4)]
        for clip in data:
            sound(root / f"Audio/{source}/{clip['id'].removesuffix('.wav')}.flac", rate=32_000)
        text(root / f"json_files/{source}/{short}_final.json", [json.dumps({"data": data})])
    return expect("captioning", root, train=(8, 8))


# Inputs from bug reports. Those about resuming or the machine are not layouts, and are not here.


@case
def split_words_in_file_names(root: Path) -> Case:
    """huggingface/datasets#5021."""
    names = ("a toy train.jpg", "test tubes.jpg", "train.jpg", "dev kit.jpg", "cup.jpg", "hat.jpg")
    for name in names:
        picture(root / name)
    rows = ({"file_name": name, "label": "ab"[n % 2]} for n, name in enumerate(names))
    text(root / "metadata.jsonl", map(json.dumps, rows))
    return expect("classifier", root, train=(6, 2))


@case
def a_class_named_train(root: Path) -> Case:
    """The same report, with folders."""
    for vehicle, n in product(("bus", "car", "train"), range(4)):
        picture(root / f"{vehicle}/{n}.jpg")
    return expect("classifier", root, train=(12, 3))


@case
def split_folders_without_classes(root: Path) -> Case:
    """huggingface/datasets#7880: train and test must not become speakers."""
    for split, n in product(("train", "test"), range(4)):
        sound(root / f"{split}/{n}.mp3")
    return expect("vae", root, train=(4, 0), test=(4, 0))


@case
def empty_validation_class(root: Path) -> Case:
    """huggingface/pytorch-image-models#957."""
    for name, n in product(("ash", "elm", "oak"), range(4)):
        picture(root / f"train/{name}/{n}.png")
        if name != "elm":
            picture(root / f"val/{name}/{n}.png")
    (root / "val/elm").mkdir()
    return expect("classifier", root, train=(12, 3), val=(8, 2))


@case
def one_validation_class(root: Path) -> Case:
    """The same report, where a single class has validation images."""
    for name, n in product(("ash", "elm", "oak"), range(4)):
        picture(root / f"train/{name}/{n}.png")
        picture(root / f"val/oak/{n}.png")
    return expect("classifier", root, train=(12, 3), val=(4, 1))


@case
def one_validation_image_a_class(root: Path) -> Case:
    """KevinMusgrave/pytorch-metric-learning#588. A clear refusal is right too."""
    for name in range(4):
        picture(root / f"val/{name}/only.png")
        for n in range(3):
            picture(root / f"train/{name}/{n}.png")
    return expect("retrieval", root, train=(12, 4), val=(4, 4))


@case
def fewer_images_than_a_batch(root: Path) -> Case:
    """vturrisi/solo-learn#112 and facebookresearch/moco#100."""
    for n in range(13):
        picture(root / f"{n}.jpg")
    return expect("moco", root, "--batch-size", "48", "--queue-size", "100", train=(13, 0))


@case
def twelve_bit_images(root: Path) -> Case:
    """python-pillow/Pillow#3011: 16-bit grey from a 12-bit camera. Judge by the picture."""
    for n in range(12):
        rng = noise(path := root / f"{'ab'[n % 2]}/{n}.png")
        ramp = np.linspace(0, 4000, 32)[:, None] + rng.uniform(0, 95, (32, 32))
        Image.fromarray((ramp.T if n % 2 else ramp).astype(np.uint16)).save(path)
    return expect("classifier", root, train=(12, 2))


@case
def flac_of_unknown_length(root: Path) -> Case:
    """bastibe/python-soundfile#450 and #361: an encoder writing to a pipe leaves no length."""
    for speaker, n in product("ab", range(3)):
        sound(path := root / f"{speaker}/{n}.flac", seconds=1.3)
        content = bytearray(path.read_bytes())
        content[21] &= 0xF0
        content[22:42] = bytes(20)  # the count of samples, and the checksum
        path.write_bytes(content)
    return expect("vae", root, train=(6, 2))


@case
def short_and_silent_recordings(root: Path) -> Case:
    """auspicious3000/autovc#107, and RVC's #746 with its silent files."""
    for speaker in "ab":
        for n, seconds in enumerate((0.02, 0.3, 0.7, 3)):
            sound(root / f"{speaker}/{n}.wav", seconds, 40_000)
    soundfile.write(root / "a/mute.wav", np.zeros(120_000), 40_000)
    return expect("vae", root, train=(9, 2))


@case
def unbalanced_quotes_in_tsv(root: Path) -> Case:
    """pytorch/audio#2838: Common Voice's sentences may open a quotation and never close it."""
    text(root / "metadata.tsv", _common_voice(root, "clips/", quoted=(5, 17)))
    return expect("vae", root, train=(24, 6))


def _ts(path: Path, tags: Sequence[str], lengths: Sequence[int], labels: Sequence[str]) -> None:
    rng = noise(path)
    rows = [
        ":".join([*(",".join(map(str, rng.normal(size=n).round(3))) for n in lengths), label])
        for label in labels
    ]
    text(path, ["@problemName Made", "@timeStamps false", *tags, "@data", *rows])


@case
def ts_channels_of_two_rates(root: Path) -> Case:
    """aeon-toolkit/aeon#3085, with classes. The counts do not show how the short one is filled."""
    _ts(root / "Made_TRAIN.ts", ["@univariate false", "@classLabel true a b"], (64, 32), "ab" * 6)
    return expect("classifier", root / "Made_TRAIN.ts", train=(12, 2))


@case
def ts_header_that_is_wrong(root: Path) -> Case:
    """time-series-machine-learning/tsml-repo#92: the header's length is not the rows'."""
    tags = ["@equalLength true", "@seriesLength 0", "@classLabel true a b"]
    _ts(root / "Made_TRAIN.ts", tags, (40,), "ab" * 6)
    with (root / "Made_TRAIN.ts").open("a") as file:
        file.write("0.5,0.1,0.7,0.2,NaN,NaN:a\n")
    return expect("classifier", root / "Made_TRAIN.ts", train=(13, 2))


# Further layouts of the same kinds


@case
def libritts(root: Path) -> Case:
    _libri(root, {"train-clean-100": (19, 26), "train-other-500": (20,), "dev-clean": (84,)}, True)
    return expect("vae", root, train=(12, 3), val=(4, 1))


@case
def ljspeech(root: Path) -> Case:
    """One speaker, and a table without a header whose cells are parted by bars."""
    for n in range(6):
        sound(root / f"wavs/LJ001-{n:04}.wav", rate=22_050)
    text(root / "metadata.csv", (f"LJ001-{n:04}|{sentence(n)}|{sentence(n)}" for n in range(6)))
    return expect("vae", root, train=(6, 0))


@case
def timit(root: Path) -> Case:
    """Speakers lie below the dialect regions."""
    for split, region, speaker, take in product(("TRAIN", "TEST"), (1, 2), "AB", (1, 2)):
        sound(root / f"{split}/DR{region}/F{split[1]}{speaker}{region}/SA{take}.WAV")
    flags = "--pattern", "{split}/*/{speaker}/*"
    return expect("vae", root, *flags, train=(8, 4), test=(8, 4))


@case
def speakers_in_file_names(root: Path) -> Case:
    for digit, speaker in product(range(3), ("george", "lucas")):
        sound(root / f"recordings/{digit}_{speaker}_0.wav")
    return expect("vae", root, "--pattern", "*_{speaker}_*", train=(6, 2))


@case
def fsd50k(root: Path) -> Case:
    """Numbers for names, several labels in a cell, and validation as a column of `dev`."""
    labels = ("Bark,Animal", "Rain,Water", "Meow,Animal")
    for n in range(15):
        sound(root / f"FSD50K.{'dev' if n < 12 else 'eval'}_audio/{64_000 + n}.wav")
    rows = [(64_000 + n, labels[n % 3], "/m/0", "train" if n < 9 else "val") for n in range(15)]
    table(root / "FSD50K.ground_truth/dev.csv", "fname,labels,mids,split", rows[:12])
    table(root / "FSD50K.ground_truth/eval.csv", "fname,labels,mids", [r[:3] for r in rows[12:]])
    return expect("classifier", root, train=(9, 5), val=(3, 5), test=(3, 5))


@case
def gtzan(root: Path) -> Case:
    """Beside the sounds lie as many pictures of them, and a table of features."""
    rows = []
    for genre, n in product(("blues", "jazz", "rock"), range(4)):
        sound(root / f"genres_original/{genre}/{genre}.{n:05}.wav")
        picture(root / f"images_original/{genre}/{genre}{n:05}.png")
        rows.append((f"{genre}.{n:05}.wav", 661_794, 0.35 + n, genre))
    table(root / "features_30_sec.csv", "filename,length,chroma_stft_mean,label", rows)
    return expect("classifier", root, "--modality", "audio", train=(12, 3))


@case
def food101(root: Path) -> Case:
    """Lists of names without a suffix, as text and again as JSON."""
    dishes = ("apple_pie", "ramen", "tacos")
    for split, numbers in (("train", range(100, 104)), ("test", range(104, 106))):
        names = {d: [f"{d}/{at}{n}" for n in numbers] for at, d in enumerate(dishes, start=1)}
        listed = [name for own in names.values() for name in own]
        for name in listed:
            picture(root / f"images/{name}.jpg")
        text(root / f"meta/{split}.txt", listed)
        text(root / f"meta/{split}.json", [json.dumps(names)])
    text(root / "meta/classes.txt", dishes)
    return expect("classifier", root, train=(12, 3), test=(6, 3))


@case
def tiny_imagenet(root: Path) -> Case:
    """Training has a folder for each class, and validation a table."""
    classes = ("n01443537", "n01629819", "n01641577")
    for name in classes:
        for n in range(4):
            picture(root / f"train/{name}/images/{name}_{n}.JPEG")
        boxes = (f"{name}_{n}.JPEG\t0\t{n}\t63\t58" for n in range(4))
        text(root / f"train/{name}/{name}_boxes.txt", boxes)
    for n in range(6):
        picture(root / f"val/images/val_{n}.JPEG")
        picture(root / f"test/images/test_{n}.JPEG")
    rows = (f"val_{n}.JPEG\t{classes[n % 3]}\t0\t{n}\t44\t62" for n in range(6))
    text(root / "val/val_annotations.txt", rows)
    text(root / "wnids.txt", classes)
    return expect("classifier", root, train=(12, 3), val=(6, 3))


@case
def ham10000(root: Path) -> Case:
    """Two folders only portion the files, and the label's column has a name of its own."""
    rows = []
    for n in range(12):
        picture(root / f"HAM10000_images_part_{n % 2 + 1}/ISIC_{n:07}.jpg")
        rows.append((f"HAM_{n // 2:07}", f"ISIC_{n:07}", ("nv", "mel", "bcc")[n % 3], "fm"[n % 2]))
    table(root / "HAM10000_metadata.csv", "lesion_id,image_id,dx,sex", rows)
    return expect("classifier", root, "--label-column", "dx", train=(12, 3))


@case
def cassava(root: Path) -> Case:
    for n in range(13):
        picture(root / f"{'train' if n < 12 else 'test'}_images/{1000 + n}.jpg")
    table(root / "train.csv", "image_id,label", [(f"{1000 + n}.jpg", n % 3) for n in range(12)])
    table(root / "sample_submission.csv", "image_id,label", [("1012.jpg", 4)])
    text(root / "label_num_to_disease_map.json", [json.dumps({"0": "a", "1": "b", "2": "c"})])
    return expect("classifier", root, train=(12, 3))


@case
def intel_scenes(root: Path) -> Case:
    for split, scene, n in product(("train", "test"), ("sea", "street"), range(3)):
        picture(root / f"seg_{split}/seg_{split}/{scene}/{split}{n}.jpg")
        picture(root / f"seg_pred/seg_pred/{n}.jpg")
    return expect("classifier", root, train=(6, 2), test=(6, 2))


@case
def oxford_pets(root: Path) -> Case:
    """Lists without a header, with several columns of numbers, and masks of the same names."""
    rows = []
    for n, (kind, breed) in product(range(6), enumerate(("Bengal", "Birman", "pug"), start=1)):
        picture(root / f"images/{breed}_{n}.jpg")
        rows.append(f"{breed}_{n} {kind} {1 + kind // 3} {kind % 3 + 1}")
    text(root / "annotations/list.txt", ["#Image CLASS-ID SPECIES BREED ID", *rows])
    text(root / "annotations/trainval.txt", rows[:12])
    text(root / "annotations/test.txt", rows[12:])
    return expect("classifier", root, "--label-column", "2", train=(12, 3), test=(6, 3))


@case
def in_shop(root: Path) -> Case:
    """A count stands above the header, columns are lined up, and queries have a gallery."""
    rows = []
    for item, view in product(range(8), range(3)):
        name = f"img/{('MEN', 'WOMEN')[item % 2]}/Tees/id_{item:08}/01_{view}_front.jpg"
        picture(root / name)
        status = "train" if item < 5 else ("query", "gallery")[view > 0]
        rows.append(f"{name:60}id_{item:08} {status}")
    head = [len(rows), "image_name item_id evaluation_status"]
    text(root / "Eval/list_eval_partition.txt", [*head, *rows])
    return expect("retrieval", root, train=(15, 5), test=(9, 3))


@case
def market1501(root: Path) -> Case:
    for split, person, n in product(("train", "test"), range(1, 4), range(3)):
        person += 10 * (split == "test")
        picture(root / f"bounding_box_{split}/{person:04}_c{n}s1_000451_03.jpg")
    flags = "--pattern", "bounding_box_{split}/{label}_*"
    return expect("retrieval", root, *flags, train=(9, 3), test=(9, 3))


@case
def a_fourth_split(root: Path) -> Case:
    for split, name, n in product(("train", "val", "test", "extra"), "ab", range(3)):
        picture(root / f"{split}/{name}/{n}.png")
    return expect("classifier", root, train=(6, 2), val=(6, 2), test=(6, 2))


@case
def a_class_named_valid(root: Path) -> Case:
    for name, n in product(("valid", "invalid"), range(4)):
        picture(root / f"{name}/{n}.png")
    return expect("classifier", root, train=(8, 2))


@case
def ucr_folder(root: Path) -> Case:
    for split, count in (("TRAIN", 12), ("TEST", 6)):
        _ts(root / f"Made_{split}.ts", ["@classLabel true a b"], (30,), "ab" * (count // 2))
    text(root / "Made.txt")
    return expect("classifier", root, train=(12, 2), test=(6, 2))


# Comparing with the product


def counts(report: str) -> Counts:
    """From what `inspect` prints on standard output, for up to 40 classes."""
    sizes = re.findall(r"(?m)^(train|val|test): ([\d,]+) (?:clips with ([\d,]+))?", report)
    rows = re.findall(r"(?m)^((?: +[\d,]+)+)  (?!\(none\)$)\S.*$", report)
    return {
        split: (
            int(size.replace(",", "")),
            int(captions.replace(",", "") or sum(row.split()[at] != "0" for row in rows)),
        )
        for at, (split, size, captions) in enumerate(sizes)
    }
