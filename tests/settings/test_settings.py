from pathlib import Path

import pytest
import torch
from harness import TOY, assert_identical, call, train, words
from hypothesis import given
from hypothesis import strategies as st

from common import Config, UserError, load_model
from common.cli.catalogue import load_recipe
from common.core.batches import chunks
from common.settings.files import read_config_file, to_yaml
from common.training.fit import fit
from common.training.optimizers import MovingAverage, learning_rate, make_optimizer
from recipes.vae import Settings, recipe


def parse(*flags):
    return recipe.parse(words(*flags))


@pytest.fixture
def file(tmp_path):
    return tmp_path / "settings.yaml"


def test_flags_beat_the_file_which_beats_the_preset_which_beats_the_defaults(file):
    file.write_text("preset: paper\nchannels: 32\nbank-size: 2\nlr: 1e-3\nwandb_name: 007\n")
    config = parse("--config", file, "--channels 16")
    assert (config.channels, config.bank_size, config.mels, config.keep) == (16, 2, 512, 2)
    assert (config.lr, config.wandb_name) == (0.001, "007")


def test_settings_that_are_made_in_python_are_those_of_the_flags():
    assert Settings(preset="paper", channels=16) == parse("--preset paper --channels 16")
    assert Settings(data="x", encoder="a/b").code_size == 64  # which the encoder implies
    assert Settings(epochs=2).steps is None


def test_fit_trains_the_preset_that_it_records(run):
    given = dict(channels=4, code_size=4, batch_size=2, steps=1, val_fraction=0, workers=0)
    fit(Settings(preset="paper", segment_frames=16, output=str(run), **given), recipe.build)
    assert load_model(run).space.size == 512


def test_a_resume_starts_from_its_stored_settings(run, tmp_path, monkeypatch):
    unbroken = train(TOY, tmp_path / "unbroken", "--lr 0.02 --exact --seed 3")
    train(TOY, run, "--lr 0.02 --exact --seed 3 --stop-at 4")
    monkeypatch.setattr(Config, "implied", lambda self, given: {"batch_size": 3})
    assert_identical(train(TOY, run), unbroken)


def test_the_preset_follows_from_whether_there_is_data():
    assert (parse().preset, parse("--data x").preset) == ("demo", "auto")


def test_the_paper_preset_has_the_published_settings():
    published = dict(
        channels=128, bank_size=8, kernel_size=5, subsampling=(1, 2, 1, 2, 1, 2),
        sample_rate=24000, mels=512, fft_size=2048, hop_size=300, window_size=1200,
        segment_frames=128, batch_size=128, optimizer="adam", lr=5e-4, amsgrad=True,
        weight_decay=1e-4, clip_norm=5, lambda_rec=10, lambda_kl=1, annealing_steps=20000,
        steps=200000, reference="same", lambda_spread=0, lambda_adversary=0, disguise=0, cepstra=0,
        guided=False,
    )  # fmt: skip
    assert parse("--preset paper").model_dump(include=set(published)) == published


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("--batch_size=7", "batch_size", 7),
        ("--wandb_name=a_b=c", "wandb_name", "a_b=c"),
        ("--amsgrad", "amsgrad", True),
        ("--amsgrad=True", "amsgrad", True),
        ("--preset paper --amsgrad=False", "amsgrad", False),
        ("--preset paper --amsgrad false", "amsgrad", False),
        ("--preset paper --no-amsgrad", "amsgrad", False),
        ("--betas 0.8,0.9", "betas", (0.8, 0.9)),
        ("--betas 0.8 0.9", "betas", (0.8, 0.9)),
        ("'--betas=[0.8, 0.9]'", "betas", (0.8, 0.9)),
        ("--wandb-tags a --wandb-tags b,c", "wandb_tags", ("a", "b", "c")),
        ("--milestones 5", "milestones", (5,)),
        ("--patience=None", "patience", None),
        ("--epochs 2", "steps", None),
        ("--data ~/speech", "data", str(Path.home() / "speech")),
    ],
)
def test_flags_are_read_as_people_and_sweeps_write_them(flags, name, value):
    assert getattr(parse(flags), name) == value


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch-sise 3", "no flag --batch-sise. Did you mean --batch-size?"),
        ("--lr -1", "--lr cannot be '-1': it must be greater than 0"),
        ("--lr nan", "--lr cannot be 'nan'"),
        ("--steps 1.5", "--steps cannot be '1.5'"),
        ("--val-fraction 1", "--val-fraction cannot be '1'"),
        ("--betas 0.9", "--betas cannot be '0.9'"),
        ("--amsgrad maybe", "--amsgrad cannot be 'maybe'"),
        ("--preset huge", "--preset cannot be 'huge'"),
        ("--lr", "--lr needs a value"),
        ("--data a b", "--data takes one value"),
        ("--data ''", "--data is empty"),
        ("--steps 3 --epochs 2", "either --steps or --epochs"),
        ("--schedule multistep", "--milestones"),
        ("--segment-frames 33", "--segment-frames must be a multiple of 2"),
        ("--sample-rate 8000", "--max-hertz"),
        ("--config nowhere.yaml", "nowhere.yaml"),
    ],
)
def test_a_wrong_flag_is_named(flags, message):
    with pytest.raises(UserError) as error:
        parse(flags)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "seed: 1\nbatchsize: 3",
            "line 2: there is no setting batchsize. Did you mean batch_size?",
        ),
        ("batch_size: 1\nbatch-size: 2", "line 2: batch_size is set twice"),
        ("lr: -1", "lr in .*settings.yaml cannot be '-1'"),
        ("lr: {a: 1}", "lr must be a value or a flat list"),
        ("- 1", "must hold settings"),
        ("lr: [1", "is not valid YAML"),
        ("micro_batch_size: 2\ngradient_accumulation_steps: 2", "either --micro-batch-size or"),
    ],
)
def test_a_wrong_config_file_is_named(file, text, message):
    file.write_text(text)
    with pytest.raises(UserError, match=message):
        parse("--config", file)


@given(st.one_of(st.binary(), st.text("lr: -[]{}&*!\n1e'\"~#?|", max_size=20).map(str.encode)))
def test_any_bytes_are_settings_or_our_own_error(tmp_path_factory, content):
    file = tmp_path_factory.getbasetemp() / "any.yaml"
    file.write_bytes(content)
    try:
        assert set(read_config_file(Settings, file)) <= set(Settings.model_fields)
    except UserError as error:
        assert "any.yaml" in str(error)


@pytest.mark.parametrize("preset", ["demo", "small", "paper"])
def test_stored_settings_read_back_unchanged(file, preset):
    config = parse("--preset", preset, "--wandb-tags 1,no --wandb-name '1e3' --betas 0.5,0.6")
    file.write_text(to_yaml(config))
    assert parse("--config", file) == config


def test_a_recipes_default_keeps_the_range_the_help_and_the_base_default():
    field, base = Settings.model_fields["lr"], Config.model_fields["lr"]
    assert (field.default, base.default) == (3e-3, 1e-3)
    assert (field.metadata, field.description) == (base.metadata, base.description)
    assert all(field.description for field in Settings.model_fields.values())


def test_help_groups_the_flags_and_lists_the_commands(capsys):
    assert call("vae", "--help-all") == 0
    text = capsys.readouterr().out
    places = [text.index(part) for part in ("─ Data", "--val-data", "─ Batch", "─ W&B", "convert")]
    assert places == sorted(places)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        (dict(schedule="constant"), [1, 1, 1, 1, 1, 1]),
        (dict(schedule="step", decay_every=2, decay_rate=0.5), [1, 1, 0.5, 0.5, 0.25, 0.25]),
        (
            dict(schedule="multistep", milestones=(1, 4), min_lr=0.05),
            [1, 0.1, 0.1, 0.1, 0.05, 0.05],
        ),
        (dict(warmup_steps=3, warmup_lr=0.4, min_lr=0.2), [0.4, 0.6, 0.8, 1, 0.8, 0.4]),
    ],
)
def test_schedules(settings, rates):
    config = Config(lr=1, steps=6, **settings)
    assert [learning_rate(config, step) for step in range(1, 7)] == pytest.approx(rates)


def test_optimizer_settings_reach_the_optimizer():
    config = Config(optimizer="ADAM", betas=(0.5, 0.6), amsgrad=True, weight_decay=0.1)
    optimizer = make_optimizer(config, torch.nn.Linear(2, 2), ())
    group = optimizer.param_groups[0]
    assert type(optimizer) is torch.optim.Adam
    assert (group["betas"], group["amsgrad"], group["weight_decay"]) == ((0.5, 0.6), True, 0.1)


@pytest.mark.parametrize(
    ("name", "message"), [("adamm", "Did you mean adam"), ("LBFGS", "repeats")]
)
def test_an_unusable_optimizer_is_refused_before_any_folder_is_made(run, name, message):
    with pytest.raises(UserError, match=message):
        train(TOY, run, "--optimizer", name)
    assert not run.exists()


def test_the_moving_average_is_a_plain_mean_and_then_decays():
    model = torch.nn.Linear(1, 1, bias=False)
    average = MovingAverage(model, 0.5)
    for step, value in enumerate((2.0, 4.0, 9.0), start=1):
        model.weight.data.fill_(value)
        average.update(step)
    with average.applied():
        assert model.weight.item() == 0.5 * 3 + 0.5 * 9
    assert model.weight.item() == 9


@pytest.mark.parametrize("name", ["vae", "moco", "retrieval", "classifier", "captioning"])
def test_no_default_batch_leaves_one_of_eight_processes_without_work(name):
    recipe, _ = load_recipe(name)
    part = "--backbone" if name in ("moco", "retrieval", "classifier") else "--encoder"
    for flags in ("", "--data a", "--preset paper", f"--data a {part} some/model"):
        size = recipe.parse(flags.split()).batch_size
        assert len(chunks(size, -(-size // 8))) == 8
