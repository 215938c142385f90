"""`--data http://...`, from a real server on loopback."""

import os
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from generated import write_blotches, write_waves
from harness import build

from common.data.reading import Reading
from common.data.sources.opening import download
from common.data.stream.store import StoreError


class Handler(SimpleHTTPRequestHandler):
    def copyfile(self, source, target):
        pause = {"/slow.bin": 0.1, "/silent.bin": 1.0}.get(self.path, 0)
        while block := source.read(1000):
            time.sleep(pause)
            target.write(block)

    def log_message(self, *_):
        pass


@pytest.fixture
def url(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_table_is_read_and_read_again_once_it_has_changed(url, tmp_path):
    for classes, seconds in (("ab", 1e9), ("cd", 2e9)):
        os.utime(write_waves(tmp_path / "d.csv", list(classes * 5)), (seconds, seconds))
        task = build("classifier", "--data", f"{url}/d.csv", "--network rocket")
        assert task.assets["classes"] == list(classes)


def test_a_folder_is_read_by_its_index_pages(url, tmp_path):
    write_blotches(tmp_path / "pets", 6, ["black cat", "dög"])
    task = build("classifier", "--data", f"{url}/pets", "--preset small --width 2")
    assert (task.train_size, task.assets["classes"]) == (6, ["black cat", "dög"])


def test_a_slow_download_may_outlast_the_patience_but_a_silent_one_may_not(url, tmp_path):
    for name in ("slow.bin", "silent.bin"):
        (tmp_path / name).write_bytes(content := bytes(range(250)) * 80)
    reading = Reading(patience_seconds=1.5)
    assert download(f"{url}/slow.bin", reading).read_bytes() == content
    with pytest.raises(StoreError, match="The store failed"):
        download(f"{url}/silent.bin", reading)
