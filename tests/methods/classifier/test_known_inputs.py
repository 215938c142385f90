"""A model of series holds new input against what it was trained on."""

import numpy as np
import pandas as pd
import pytest
from harness import CLASSIFIER, call, read_csv, train, write_table

from common import load_predictor

AX, AY = ([f"{stem}{n}" for n in range(12)] for stem in ("ax", "ay"))


def shaking(count, seed):
    """The class says which channel shakes."""
    rng, rows = np.random.default_rng(seed), []
    for number in range(count):
        channels = [np.sin(np.arange(12) + rng.uniform(0, 6)), rng.normal(0, 0.1, 12)]
        rows.append(["xy"[number % 2], *np.concatenate(channels[:: (-1) ** number])])
    return pd.DataFrame(rows, columns=["label", *AX, *AY])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("known")
    shaking(24, 0).to_csv(folder / "train.csv", index=False)
    return train(
        CLASSIFIER, folder / "run", "--network rocket --steps 2 --data", folder / "train.csv"
    )


@pytest.mark.parametrize("columns", [AY + AX, sorted(AX + AY), [*AX, "label", *AY[::-1]]])
def test_columns_are_matched_by_name(trained, columns):
    new, predictor = shaking(8, 1), load_predictor(trained)
    assert np.allclose(predictor.predict_proba(new[columns]), predictor.predict_proba(new))
    assert predictor.predict(new[columns]) == list(new["label"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda new: new[AX[:8] + AY[:8]], "no column ax8"),
        (lambda new: new[AX], "no column ay0"),
        (lambda new: new[AX + AY].assign(**dict.fromkeys(AY)), "no values in the channel ay"),
        (lambda new: 9.81 * new[AX + AY], "check the units"),
        (lambda new: new[AX + AY] / 9.81, "check the units"),
    ],
)
def test_what_is_unlike_the_training_data_is_refused(trained, tmp_path, capsys, change, message):
    change(shaking(8, 1)).to_csv(new := tmp_path / "new.csv", index=False)
    command = "predict", trained, "--data", new, "--output", tmp_path / "p.csv"
    assert call(CLASSIFIER, *command) == 2
    assert message in capsys.readouterr().err
    assert call(CLASSIFIER, *command, "--force") == (2 if "column" in message else 0)


def test_an_array_of_another_length_is_refused_and_the_card_says_what_is_expected(trained):
    with pytest.raises(ValueError, match="a length of 30, and training had 12"):
        load_predictor(trained).predict(np.sin(np.arange(60.0)).reshape(30, 2))
    assert "ax0, ax1" in (trained / "model/README.md").read_text()


def test_the_answers_come_in_the_inputs_order(trained):
    new, predictor = shaking(8, 1), load_predictor(trained)
    assert predictor.predict(new.assign(split=["test", "train"] * 4)) == list(new["label"])


def logged(number, rate, seconds=4.8):
    times = np.arange(round(seconds * rate)) / rate
    return pd.DataFrame({"time": times, "ax": np.sin(times * (3, 6)[number % 2] + number)})


@pytest.fixture(scope="module")
def of_a_logger(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logger")
    for number in range(16):
        path = folder / "data" / ("slow", "fast")[number % 2] / f"{number}.csv"
        write_table(path, ("time", "ax"), *logged(number, 10).values)
    return train(CLASSIFIER, folder / "run", "--network rocket --steps 2 --data", folder / "data")


@pytest.mark.parametrize("rate", [5, 20, 33])
def test_another_rate_is_resampled(of_a_logger, rate):
    said = load_predictor(of_a_logger).predict([logged(n, rate) for n in range(20, 26)])
    assert said == ["slow", "fast"] * 3


def test_a_time_in_other_units_is_refused(of_a_logger, tmp_path, capsys):
    (logged(0, 10) * [1000, 1]).to_csv(new := tmp_path / "new.csv", index=False)
    assert (
        call(CLASSIFIER, "predict", of_a_logger, "--data", new, "--output", tmp_path / "p.csv") == 2
    )
    assert "too far apart to resample" in capsys.readouterr().err


def test_a_long_tables_recordings_keep_their_order(of_a_logger, tmp_path):
    ids = [9, 2, 4, 1]
    pd.concat([logged(n, 10).assign(id=n) for n in ids]).to_csv(tmp_path / "a.csv", index=False)
    output = tmp_path / "p.csv"
    assert (
        call(CLASSIFIER, "predict", of_a_logger, "--data", tmp_path / "a.csv", "--output", output)
        == 0
    )
    assert [(row["name"], row["label"]) for row in read_csv(output)] == [
        (str(n), ("slow", "fast")[n % 2]) for n in ids
    ]


def test_predictions_never_replace_the_training_file(trained, tmp_path, capsys):
    table = trained.with_name("train.csv")
    before = table.read_bytes()
    shaking(2, 1).to_csv(tmp_path / "new.csv", index=False)
    assert (
        call(CLASSIFIER, "predict", trained, "--data", tmp_path / "new.csv", "--output", table) == 2
    )
    assert "would replace the run's training data" in capsys.readouterr().err
    assert table.read_bytes() == before
