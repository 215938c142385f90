import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings

# Set before any library is imported. No test reads the user's configs or talks to another host.
HOME = Path(tempfile.mkdtemp(prefix="lockstep-tests-"))
OF_THE_USER = ("WANDB_", "ACCELERATE_", "MLFLOW_", "AWS_", "FSSPEC_")
for name in [name for name in os.environ if name.startswith(OF_THE_USER)]:
    del os.environ[name]
STARTUP = str(Path(__file__).parent / "startup")
USERS_GPUS = os.environ.get("CUDA_VISIBLE_DEVICES")
os.environ.update(
    AWS_ACCESS_KEY_ID="made-up",
    AWS_SECRET_ACCESS_KEY="made-up",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",  # where nothing listens, until a test starts its store
    HF_HOME=str(HOME / "huggingface"),
    HF_HUB_OFFLINE="1",
    LOCKSTEP_CACHE=str(HOME / "cache"),
    MLFLOW_DISABLE_TELEMETRY="true",
    NETRC=str(HOME / "netrc"),
    WANDB_CONFIG_DIR=str(HOME / "wandb"),
    WANDB_CACHE_DIR=str(HOME / "wandb"),
    WANDB_DATA_DIR=str(HOME / "wandb"),
    WANDB_MODE="disabled",
    WANDB_ERROR_REPORTING="false",
    WANDB_X_DISABLE_STATS="true",
    WANDB_X_DISABLE_MACHINE_INFO="true",
    CUDA_VISIBLE_DEVICES="",
    ACCELERATE_USE_CPU="true",
    OMP_NUM_THREADS="1",
    PYTHONPATH=os.pathsep.join(filter(None, [STARTUP, os.environ.get("PYTHONPATH")])),
)

# A background job ignores Ctrl-C, and nohup a hang-up. What the tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """Start with the longest files, so that neither worker is left alone with one at the end."""
    longest = "promise emulated_cuda forks survival install wandb_online wandb s3 tune spawning"
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in longest.split())


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)


@pytest.fixture(autouse=True)
def own_import_path():
    """Loading a recipe's file puts its folder on the path, which must not outlast the test."""
    before = sys.path.copy()
    yield
    sys.path[:] = before


@pytest.fixture(autouse=True, scope="session")
def draw_curves():
    """Runs in this process draw no curves, which take longer than they train. This does."""
    from common.run.history import History

    draw = History.draw
    with mock.patch.object(History, "draw", lambda history, overview: None):
        yield draw


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("LOCKSTEP_TEST_DATA")
    if not folder:
        pytest.skip("LOCKSTEP_TEST_DATA does not name the folder of real recordings")
    return Path(folder)


@pytest.fixture(scope="session")
def on_gpus():
    """The environment in which a launched process sees the GPUs, and how many there are."""
    import torch

    seen = {name: v for name, v in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    seen |= {} if USERS_GPUS is None else {"CUDA_VISIBLE_DEVICES": USERS_GPUS}
    count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    if not torch.version.cuda or not (found := int(subprocess.check_output(count, env=seen))):
        pytest.skip("there is no CUDA device")
    return {"CUDA_VISIBLE_DEVICES": USERS_GPUS, "ACCELERATE_USE_CPU": None}, found


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture(scope="session")
def recordings(tmp_path_factory):
    """Generated speech: three speakers' folders of four words each. Copy it before changing it."""
    from common.methods.vae.data.demo import generated_rows

    folder = tmp_path_factory.mktemp("recordings")
    for row in generated_rows(takes=1):
        if row.folder in ("bass", "alto", "child") and row.columns["word"] < "oxi":
            (folder / row.folder).mkdir(exist_ok=True)
            (folder / row.file.name).write_bytes(row.file.read())
    return folder


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """scikit-learn's digits: ten classes' folders of about twelve. Copy it before changing it."""
    from common.vision.demo import digit_rows

    folder = tmp_path_factory.mktemp("pictures")
    for row in digit_rows()[:120]:
        (folder / row.folder).mkdir(exist_ok=True)
        (folder / row.file.name).write_bytes(row.file.read())
    return folder


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Generated colour images, which `auto` takes for photographs: four classes' folders of six."""
    import numpy as np
    from PIL import Image

    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    colours = {"red": (160, 0, 0), "green": (0, 160, 0), "blue": (0, 0, 160), "gold": (160, 130, 0)}
    for name, colour in colours.items():
        (folder / name).mkdir()
        for take in range(6):
            pixels = rng.integers(90, size=(36, 40 + take, 3)) + colour
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{take}.png")
    return folder


@pytest.fixture(scope="session")
def sounds(tmp_path_factory):
    """Twelve generated recordings with a metadata.csv of captions. Copy it before changing it."""
    from harness import write_table

    from common.methods.captioning.demo import generated_sounds

    folder, clips = tmp_path_factory.mktemp("sounds"), generated_sounds(12)
    for clip in clips:
        (folder / clip.name).write_bytes(clip.file.read())
    rows = ((clip.name, *clip.captions) for clip in clips)
    write_table(folder / "metadata.csv", ("file_name", "caption"), *rows)
    return folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """kind -> the folder of a small, randomly initialised model of transformers."""
    from tiny_models import save

    folder = tmp_path_factory.mktemp("models")
    return lambda kind: folder / kind if (folder / kind).is_dir() else save(kind, folder / kind)


@pytest.fixture
def toys(tiny_model, monkeypatch):
    """Tiny random models in the place of those that the recipes' tables of defaults name."""
    from common.cli.catalogue import load_recipe
    from common.settings.defaults import ByEffort

    dinov2, whisper, ast = (str(tiny_model(kind)) for kind in ("dinov2", "whisper", "ast"))
    changes = {
        ("photographs", "backbone"): dinov2,
        ("photographs, where that gains", "second_backbone"): None,
        ("a student of a classifier", "backbone"): str(tiny_model("resnet")),
        ("pictures", "backbone"): str(tiny_model("siglip")),
        ("sounds", "encoder"): ByEffort(whisper, ast),
        ("--effort best", "decoder"): str(tiny_model("gpt2")),
        ("sentences", "encoder"): whisper,
    }
    monkeypatch.setattr("common.vision.auto.DINOV2", (dinov2,))
    for recipe in ("classifier", "retrieval", "moco", "captioning", "vae"):
        table = load_recipe(recipe)[0].settings.defaults
        for (case, name), value in changes.items():
            if case in table:
                monkeypatch.setitem(table[case], name, value)


@pytest.fixture
def toy_rival(toys, tiny_model, monkeypatch):
    """A tiny random SigLIP as the backbone that `auto` compares its usual one with."""
    from common.cli.catalogue import load_recipe

    siglip = str(tiny_model("siglip"))
    for recipe in ("classifier", "retrieval", "moco"):
        table = load_recipe(recipe)[0].settings.defaults
        monkeypatch.setitem(table["photographs, where that gains"], "second_backbone", siglip)
    return siglip


@pytest.fixture(scope="session")
def two_process_config(tmp_path_factory):
    """An HF_HOME in which `accelerate config` has chosen two processes."""
    home = tmp_path_factory.mktemp("home")
    (home / "accelerate").mkdir()
    shipped = Path(__file__).parent.parent / "accelerate_configs/multi_cpu.yaml"
    shutil.copy(shipped, home / "accelerate/default_config.yaml")
    return home
