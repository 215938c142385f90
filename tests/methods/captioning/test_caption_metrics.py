"""BLEU, ROUGE-L and CIDEr-D, and the `score` command."""

import json
import math

import pytest
from harness import CAPTIONING, call, read_csv, write_table

from common.methods.captioning.metrics import caption_metrics
from common.methods.captioning.vocabulary import Words, split_words


def score(candidates, references):
    return call(CAPTIONING, "score --candidates", candidates, "--references", references)


def test_score_gives_the_published_figures(real_data, tmp_path, capsys):
    both = real_data / "captions/clotho_scored_candidates.csv"
    rows = [(row["file_name"], row["candidate"]) for row in reversed(read_csv(both))]
    candidates = write_table(tmp_path / "c.csv", ("file_name", "caption_predicted"), *rows)
    published = json.loads((real_data / "captions/corpus_scores.json").read_text())
    for file in (candidates, both):
        assert score(file, both) == 0
        assert json.loads(capsys.readouterr().out) == pytest.approx(published, abs=1e-9)


def test_a_small_case_worked_by_hand():
    found = caption_metrics(["a dog dog barks"], [["A dog barks, very loudly."]])
    brevity = math.exp(1 - 5 / 4)
    assert found["bleu_1"] == pytest.approx(brevity * 3 / 4)
    assert found["bleu_2"] == pytest.approx(brevity * math.sqrt(3 / 4 * 2 / 3))
    assert found["bleu_3"] == 0
    assert found["rouge_l"] == pytest.approx(2.44 * 0.75 * 0.6 / (0.6 + 1.44 * 0.75))


def test_perfect_captions_score_the_most_and_empty_ones_nothing():
    references = [["rain falls on a roof"], ["two dogs bark far away"]]
    perfect = caption_metrics([texts[0] for texts in references], references)
    assert list(perfect.values()) == pytest.approx([1, 1, 1, 1, 1, 10])
    assert not any(caption_metrics(["", "..."], references).values())


def test_punctuation_is_deleted_and_not_spaced():
    assert split_words("It\u2019s a “High-pitched” beep!") == ("its", "a", "highpitched", "beep")


def test_a_clip_missing_on_either_side_is_named(tmp_path, capsys):
    header = ("file_name", "caption_predicted")
    candidates = write_table(tmp_path / "c.csv", header, ("a.wav", "x"), ("extra.wav", "y"))
    header = ("file_name", "caption_1")
    references = write_table(tmp_path / "r.csv", header, ("a.wav", "x"), ("lost.wav", "z"))
    assert score(candidates, references) == 2
    message = capsys.readouterr().err
    assert "c.csv has no caption for 1 clips: lost.wav" in message
    assert "r.csv has no caption for 1 clips: extra.wav" in message


def test_references_may_have_a_row_for_each_caption(tmp_path, capsys):
    rows = [("file_name", "caption_predicted"), ("'-abc", "a cat"), ("d", "wind")]
    candidates = write_table(tmp_path / "c.csv", *rows)
    rows = [("youtube_id", "caption"), ("-abc", "a dog"), ("d", "wind"), ("-abc", "a cat")]
    assert score(candidates, write_table(tmp_path / "r.csv", *rows)) == 0
    assert json.loads(capsys.readouterr().out)["rouge_l"] == 1


def test_two_candidates_for_one_clip_are_refused(tmp_path, capsys):
    file = write_table(tmp_path / "c.csv", ("file_name", "caption"), ("a", "x"), ("a", "y"))
    assert score(file, file) == 2
    assert "several captions for a" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["一只狗在院子里叫", "犬が庭でワンと吠える"])
def test_a_script_without_spaces_is_learned_and_scored_by_characters(text):
    words = Words.of([f"{text}。", "a dog"])
    assert len(words.encode(text)) == len(text)
    assert words.decode(words.encode(f"{text}。")) == text
    assert words.decode(words.encode("A dog")) == "a dog"
    scores = caption_metrics([text[:-1]], [[text]])
    assert scores["bleu_1"] == pytest.approx(math.exp(1 - len(text) / (len(text) - 1)))
