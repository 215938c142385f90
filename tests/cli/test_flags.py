"""Flags that are given more than once."""

from collections import Counter

import pytest
from harness import RETRIEVAL, call, read_csv, train, words

from common import UserError
from common.cli.catalogue import load_recipe

TINY = "--width 4 --steps 2 --batch-size 8"


def test_every_gallery_is_searched_and_a_replaced_file_is_mentioned(
    run, pictures, tmp_path, capsys
):
    train(RETRIEVAL, run, TINY, "--val-fraction 0 --data", pictures)
    old, new, hits = tmp_path / "old.npz", tmp_path / "new.npz", tmp_path / "hits.csv"
    for folder, file in (("1", old), ("2", new), ("3", new)):
        assert call(RETRIEVAL, "embed", run, "--data", pictures / folder, "--output", file) == 0
    assert capsys.readouterr().err.count("in place of the file that was there") == 1
    flags = ("--query", next(pictures.glob("1/*")), "--top 99 --output", hits)
    assert call(RETRIEVAL, "search", run, "--gallery", old, "--gallery", new, *flags) == 0
    found = Counter(row["file_name"].partition(": ")[0] for row in read_csv(hits))
    sizes = [len(list(pictures.glob(f"{folder}/*"))) for folder in "13"]
    assert found == {str(old): sizes[0], str(new): sizes[1]}
    galleries = ("--gallery", pictures / "1", "--gallery", pictures / "3")
    assert call(RETRIEVAL, "search", run, *galleries, *flags, "--sheet", tmp_path / "s.png") == 0


def test_a_repeated_source_is_taken_or_refused():
    parse = load_recipe("classifier")[0].parse
    config = parse(words("--data a --data b,c --data d --lr 1 --lr 2"))
    assert (config.data_sources, config.lr) == (("a", "b,c", "d"), 2)
    with pytest.raises(UserError, match="--test-data takes one value"):
        parse(words("--data a --test-data b --test-data c"))
