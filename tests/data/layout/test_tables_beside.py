"""A table outside `--data` counts only where its name ties it to that folder."""

import pytest
from generated import write_blotches
from harness import build, write_table

from common import UserError

FLAGS = "--preset small --width 2"


def with_table(folder, name):
    rows = ((f"{number}.png", ("ann", "bo")[number % 2]) for number in range(8))
    write_table(folder / name, ("file", "uploaded_by"), *rows)
    return write_blotches(folder / "pool", 8, ".")


@pytest.mark.parametrize("name", ["upload_log.csv", "pool_upload_log.csv", "meta/all.csv"])
def test_a_table_that_merely_lies_there_is_only_mentioned(tmp_path, name):
    with pytest.raises(UserError, match=f"--table .*{name}"):
        build("classifier", "--data", with_table(tmp_path, name), FLAGS)


@pytest.mark.parametrize("name", ["pool.csv", "pool_labels.csv"])
def test_a_table_named_after_the_folder_gives_the_labels(tmp_path, name):
    task = build("classifier", "--data", with_table(tmp_path, name), FLAGS)
    assert task.assets["classes"] == ["ann", "bo"]
