"""`--data OWNER/NAME`, with the real client against a stand-in for the Hub on loopback."""

import io
import json
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import finish

from common.audio.spectrogram import LogMel
from common.methods.vae.dataset import SpeechReader

COMMIT = "a" * 40
CLIENT = """
import datasets
datasets.config.USE_PARQUET_EXPORT = False  # that service has a host of its own
from common.methods.vae.dataset import SpeechReader
from common.audio.spectrogram import LogMel
speech = SpeechReader(LogMel()).read("team/voices")
print("\\n" + speech.fingerprint(), [recording.speaker for recording in speech])
"""


def hub(files):
    entries = [
        {"type": "file", "path": name, "size": len(raw), "oid": sha1(raw).hexdigest()}
        for name, raw in files.items()
    ]
    folders = {name.rpartition("/")[0] for name in files} - {""}
    entries += [{"type": "directory", "path": name, "oid": COMMIT} for name in sorted(folders)]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            address = urlsplit(self.path)
            path = unquote(address.path)
            inside = path.partition(COMMIT)[2].strip("/") or path.partition("/main/")[2]
            body = None
            if "/resolve/" in path:
                body = files.get(inside)
            elif "/paths-info/" in path:
                asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
                wanted = {part.removeprefix("paths=") for part in asked.split("&")}
                body = json.dumps([e for e in entries if e["path"] in wanted]).encode()
            elif "/tree/" in path and inside in ("", *folders):
                deep = "recursive=true" in address.query.lower()
                below = [e for e in entries if e["path"].startswith(f"{inside}/".lstrip("/"))]
                listed = [e for e in below if deep or e["path"].rpartition("/")[0] == inside]
                body = json.dumps(listed).encode()
            elif path.startswith("/api/datasets/team/voices") and "/tree/" not in path:
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps(
                    {"id": "team/voices", "sha": COMMIT, "siblings": siblings}
                ).encode()
            self.send_response(404 if body is None else 200)
            if body is None:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", sha1(body or b"").hexdigest())
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body or b"")

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    return ThreadingHTTPServer(("127.0.0.1", 0), Handler)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["parquet", "folders"])
def test_a_hub_dataset_equals_the_folder_and_is_kept_for_when_the_hub_is_gone(
    recordings, tmp_path, form
):
    files = {
        p.relative_to(recordings).as_posix(): p.read_bytes()
        for p in sorted(recordings.rglob("*.wav"))
    }
    if form == "parquet":
        rows = [
            {"audio": {"bytes": raw, "path": n}, "speaker": n.split("/")[0]}
            for n, raw in files.items()
        ]
        pq.write_table(pa.Table.from_pylist(rows), table := io.BytesIO())
        files = {"data/train-00000-of-00001.parquet": table.getvalue()}
    speech = SpeechReader(LogMel()).read(str(recordings))

    def assert_read(port):
        status, output = finish(
            [sys.executable, "-c", CLIENT],
            tmp_path,
            HF_ENDPOINT=f"http://127.0.0.1:{port}",
            HF_HUB_OFFLINE=None,
            HF_HUB_DISABLE_TELEMETRY=1,
            HF_HUB_DISABLE_XET=1,
            HF_HOME=tmp_path,
        )
        assert status == 0, output
        assert "Retrying" not in output
        assert output.splitlines()[-1] == f"{speech.fingerprint()} {[r.speaker for r in speech]}"

    with hub(files) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        assert_read(server.server_port)
        server.shutdown()
    assert_read(server.server_port)
