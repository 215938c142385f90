"""Writing files whole."""

from common.core.storage import replacing


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_two_writers_of_one_file_each_write_their_own(tmp_path):
    path = tmp_path / "out.csv"
    with replacing(path) as first:
        first.write_text("first")
        with replacing(path) as second:
            second.write_text("second")
        assert path.read_text() == "second"
    assert files_of(tmp_path) == {path: b"first"}
