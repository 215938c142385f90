"""`--data OWNER/NAME`, with the real client against a stand-in for the Hub on loopback."""

import io
import json
import sys
import threading
import zipfile
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import finish

from common.audio.spectrogram import LogMel
from common.data.reading import Reading
from common.methods.vae.data.speech import SpeechReader

COMMIT = "a" * 40
CLIENT = """
import datasets
datasets.config.USE_PARQUET_EXPORT = False  # that service has a host of its own
from common.data.reading import Reading
from common.methods.vae.data.speech import SpeechReader
from common.audio.spectrogram import LogMel
speech = SpeechReader(LogMel(), Reading()).read("team/voices")
print("\\n" + speech.fingerprint(), [recording.speaker for recording in speech])
"""


def hub(files, about=None, revision="main"):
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
            inside = path.partition(COMMIT)[2].strip("/") or path.partition(f"/{revision}/")[2]
            body, code, error = None, 404, "EntryNotFound"
            asked = path.partition("/revision/")[2] or "main"
            if not path.removeprefix("/api").startswith("/datasets/team/voices"):
                code, error = 401, "RepoNotFound"
            elif "/resolve/" in path and (about or {}).get("gated"):
                code, error = 401, "GatedRepo"
            elif "/resolve/" in path:
                body = files.get(inside)
            elif "/paths-info/" in path:
                form = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
                wanted = {part.removeprefix("paths=") for part in form.split("&")}
                body = json.dumps([e for e in entries if e["path"] in wanted]).encode()
            elif "/tree/" in path and inside in ("", *folders):
                deep = "recursive=true" in address.query.lower()
                below = [e for e in entries if e["path"].startswith(f"{inside}/".lstrip("/"))]
                listed = [e for e in below if deep or e["path"].rpartition("/")[0] == inside]
                body = json.dumps(listed).encode()
            elif "/tree/" not in path and asked not in (revision, COMMIT):
                error = "RevisionNotFound"
            elif "/tree/" not in path:
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps(
                    {"id": "team/voices", "sha": COMMIT, "siblings": siblings} | (about or {})
                ).encode()
            self.send_response(code if body is None else 200)
            if body is None:
                self.send_header("X-Error-Code", error)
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


@pytest.mark.exhaustive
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
    speech = SpeechReader(LogMel(), Reading()).read(str(recordings))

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


READ_MANY = """
import json, sys
import datasets
datasets.config.USE_PARQUET_EXPORT = False
from common.audio.spectrogram import LogMel
from common.core.errors import UserError
from common.data.reading import Reading, ReadingFlags
from common.methods.vae.data.speech import SpeechReader
answers = []
for name, config in json.loads(sys.argv[1]):
    try:
        reading = Reading(ReadingFlags(data_config=config))
        answers.append(SpeechReader(LogMel(), reading).read(name).fingerprint())
    except UserError as error:
        answers.append(str(error))
print("\\n" + json.dumps(answers))
"""


def answers_of(server, folder, *requests):
    """What reading each (name, configuration) gives: a fingerprint, or the error."""
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        status, output = finish(
            [sys.executable, "-c", READ_MANY, json.dumps(requests)],
            folder,
            HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}",
            HF_HUB_OFFLINE=None,
            HF_HUB_DISABLE_TELEMETRY=1,
            HF_HUB_DISABLE_XET=1,
            HF_HOME=folder,
        )
        server.shutdown()
    assert status == 0, output
    return json.loads(output.splitlines()[-1])


@pytest.fixture
def voices(recordings):
    paths = sorted(recordings.rglob("*.wav"))
    files = {path.relative_to(recordings).as_posix(): path.read_bytes() for path in paths}
    return files, SpeechReader(LogMel(), Reading()).read(str(recordings)).fingerprint()


def as_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), table := io.BytesIO())
    return table.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["parquet", "folders"])
def test_a_configuration_is_asked_for_and_then_read(voices, tmp_path, form):
    files, expected = voices
    if form == "parquet":
        rows = [
            {"audio": {"bytes": b, "path": n}, "speaker": n.split("/")[0]} for n, b in files.items()
        ]
        files = {"en/train-0.parquet": as_parquet(rows), "de/train-0.parquet": as_parquet(rows[:3])}
    else:
        files = {f"en/{name}": raw for name, raw in files.items()} | {"de/x/a.wav": b"other"}
    ending = "*.parquet" if form == "parquet" else "**"
    card = {"configs": [{"config_name": c, "data_files": f"{c}/{ending}"} for c in ("en", "de")]}
    files["README.md"] = f"---\n{json.dumps(card)}\n---\n".encode()
    requests = [("team/voices", config) for config in (None, "fr", "en")]
    unsaid, wrong, right = answers_of(hub(files, {"cardData": card}), tmp_path, *requests)
    assert "--data-config en" in unsaid and "It has en, de" in wrong
    assert right == expected


@pytest.mark.slow
def test_zipped_audio_is_read_at_a_revision(voices, tmp_path):
    files, expected = voices
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, raw in files.items():
            archive.writestr(name, raw)
    server = hub({"audio.zip": packed.getvalue()}, revision="v2")
    names = "team/voices@v2", "team/voices@v3", "team/secret"
    right, wrong, private = answers_of(server, tmp_path, *((name, None) for name in names))
    assert right == expected
    assert "no such revision" in wrong and "private" in private


@pytest.mark.slow
def test_loose_files_take_their_speakers_from_metadata_parquet(voices, tmp_path):
    files, expected = voices
    rows = [{"file_name": n.replace("/", "-"), "speaker": n.split("/")[0]} for n in files]
    flat = {name.replace("/", "-"): raw for name, raw in files.items()}
    server = hub(flat | {"metadata.parquet": as_parquet(rows)})
    assert answers_of(server, tmp_path, ("team/voices", None)) == [expected]


@pytest.mark.slow
def test_a_gated_data_set_says_so(voices, tmp_path):
    (answer,) = answers_of(hub(voices[0], {"gated": "auto"}), tmp_path, ("team/voices", None))
    assert "gated" in answer and "hf auth login" in answer
