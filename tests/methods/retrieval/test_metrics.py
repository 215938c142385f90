"""A query's own copy, and an image of its own group, is never a right answer."""

import json

import numpy as np
import pytest
import torch
from harness import RETRIEVAL, call, read, train, write_table
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from common.methods.retrieval.metrics import Keys, gallery_metrics


@given(st.integers(0, 1000))
def test_the_metrics_are_those_of_a_ranking_without_the_relatives(seed):
    generator = torch.Generator().manual_seed(seed)
    z = torch.nn.functional.normalize(torch.randn(40, 6, generator=generator))
    keys = Keys(*(torch.randint(most, (40,), generator=generator) for most in (4, 25, 3)))
    firsts, averages = [], []
    for at in range(10):
        is_right = keys.labels == keys.labels[at]
        is_kept = (keys.families != keys.families[at]) & ~(
            is_right & (keys.groups == keys.groups[at])
        )
        hits = [bool(is_right[n]) for n in (z @ z[at]).argsort(descending=True) if is_kept[n]]
        if r := sum(hits):
            firsts.append(hits[0])
            averages.append(sum(sum(hits[: n + 1]) / (n + 1) for n in range(r) if hits[n]) / r)
    found = gallery_metrics(z[:10], keys[:10], z, keys).metrics
    assert found["recall_at_1"] == pytest.approx(np.mean(firsts))
    assert found["map_at_r"] == pytest.approx(np.mean(averages))


def people(folder, seed, noise, column="camera"):
    """Twelve people before three cameras. Only the two takes of one camera look alike."""
    rng, rows = np.random.default_rng(seed), []
    for person, camera in np.ndindex(12, 3):
        scene = np.kron(rng.uniform(60, 200, (4, 4, 3)), np.ones((4, 4, 1)))
        for take in range(2):
            rows.append((f"{person}-{camera}-{take}.png", f"{seed}-{person}", camera))
            folder.mkdir(exist_ok=True)
            pixels = (scene + rng.normal(0, noise, scene.shape)).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / rows[-1][0])
    write_table(folder / "metadata.csv", ("file_name", "label", column), *rows)
    return folder


@pytest.mark.parametrize(("noise", "column"), [(2, "note"), (40, "camera")])
def test_no_figure_counts_them(tmp_path, run, capsys, noise, column):
    data, new = (people(tmp_path / str(seed), seed, noise, column) for seed in (0, 1))
    flags = (
        "--steps 1 --width 8 --image-size 16 --pooling flatten --batch-size 8 --val-fraction 0.5"
    )
    train(RETRIEVAL, run, flags, "--data", data, "--test-data", new)
    results = read(run, "results.json")
    assert results["val/recall_at_1"] < 0.4 and results["test/recall_at_1"] < 0.4

    assert call(RETRIEVAL, "index", run, "--data", new, "--output", tmp_path / "index") == 0
    for gallery in ([], ["--gallery", new], ["--gallery", tmp_path / "index"]):
        capsys.readouterr()
        assert call(RETRIEVAL, "evaluate", run, "--data", new, *gallery) == 0
        recall = json.loads(capsys.readouterr().out)["recall_at_1"]
        assert recall == pytest.approx(results["test/recall_at_1"], abs=0.03)
