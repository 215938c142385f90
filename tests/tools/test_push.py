"""The model card, `lockstep push` and `hf://`, with the real client against a stand-in."""

import base64
import json
import shutil
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PureWindowsPath
from urllib.parse import urlsplit

import pytest
from harness import BIN, CLASSIFIER, call, distance, exported, finish, read, read_csv, train, words

from common import load_model
from common.cli.catalogue import load_recipe
from common.models import sharing as artifacts

COMMIT = "b" * 40


class Hub(BaseHTTPRequestHandler):
    """Holds the one model team/pets."""

    def do_POST(self):
        body, server = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            if server.is_private is None:
                server.is_private = bool(
                    asked.get("private") or asked.get("visibility") == "private"
                )
            return self.answer({"url": f"{server.url}/team/pets"})
        if "/preupload/" in self.path:
            kept = {"uploadMode": "regular", "shouldIgnore": False}
            return self.answer({"files": [own | kept for own in json.loads(body)["files"]]})
        if "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    server.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            return self.answer(
                {"commitUrl": f"{server.url}/team/pets/commit/{COMMIT}", "commitOid": COMMIT}
            )
        return self.answer({})

    def do_GET(self):
        path, files = urlsplit(self.path).path, self.server.files
        if "/resolve/" in path:
            self.server.fetched.add(name := path.rpartition("/")[2])
            return self.answer(files[name])
        if "/tree/" in path:
            return self.answer(
                [
                    {"type": "file", "path": n, "size": len(c), "oid": sha1(c).hexdigest()}
                    for n, c in files.items()
                ]
            )
        siblings = [{"rfilename": name} for name in files]
        about = {"id": "team/pets", "sha": COMMIT, "private": self.server.is_private}
        return self.answer(about | {"siblings": siblings})

    do_HEAD = do_GET

    def answer(self, value):
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.fetched, server.is_private = {}, set(), None
        server.url = f"http://127.0.0.1:{server.server_port}"
        environment = {"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": None, "HF_TOKEN": "hf_made_up"}
        environment |= {"HF_HOME": tmp_path / "home", "HF_HUB_DISABLE_TELEMETRY": 1}
        server.run = lambda *command: finish(
            words(BIN / "lockstep", *command), tmp_path, **environment
        )
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def trained(tmp_path_factory, photos, tiny_model):
    folder = tmp_path_factory.mktemp("alice")
    shutil.copytree(photos, folder / "data")
    (folder / "data/red").rename(folder / "data/```<b>red")
    flags = "--views 1 --steps 2 --wandb-entity alice --backbone", tiny_model("dinov2")
    return train(CLASSIFIER, folder / "run", "--data", folder / "data", *flags)


def test_the_card_describes_the_model_and_holds_nothing_private(trained):
    card = (trained / "model/README.md").read_text()
    assert "24 examples (images)" in card and "local/backbone" in card
    assert '````json\n["```<b>red", "blue", "gold", "green"]\n````' in card
    assert f"val/brier: {read(trained, 'results.json')['val/brier']:.4g}" in card
    assert "alice" not in card and str(trained.parent.parent) not in card
    command = next(line for line in card.splitlines() if line.startswith("lockstep classifier"))
    config = load_recipe("classifier")[0].parse(words(command)[2:])
    assert (config.data, config.views, config.steps, config.head) == ("DATA", 1, 2, "ridge")


@pytest.mark.slow
def test_a_pushed_model_is_private_and_works_wherever_a_run_does(hub, trained, photos, tmp_path):
    status, output = hub.run("push", trained, "--repo team/pets")
    assert status == 0 and hub.is_private, output
    assert set(hub.files) == {"README.md", "config.yaml", "model.json", "model.safetensors"}
    for content in hub.files.values():
        assert b"alice" not in content and str(trained.parent.parent).encode() not in content
    hub.files["classifier.py"] = b"raise SystemExit(9)"
    status, output = hub.run(
        "classifier predict hf://team/pets --data", photos, "--output theirs.csv"
    )
    assert status == 0 and "classifier.py" not in hub.fetched, output
    assert (
        call(CLASSIFIER, "predict", trained, "--data", photos, "--output", tmp_path / "ours.csv")
        == 0
    )
    assert read_csv(tmp_path / "theirs.csv") == read_csv(tmp_path / "ours.csv")


@pytest.mark.slow
def test_a_public_repository_is_not_pushed_to_unasked(hub, trained):
    hub.is_private = False
    status, output = hub.run("push", trained, "--repo team/pets")
    assert (status, hub.files) == (2, {}) and "Give --public" in output


def test_a_strangers_model_cannot_name_code(trained, tmp_path):
    folder = shutil.copytree(trained / "model", tmp_path / "model")
    about = read(folder, "model.json")
    about["assets"]["backbone"]["model"] |= {
        "attn_implementation": "stranger/kernel",
        "auto_map": {"AutoModel": "stranger/code--model.Model"},
    }
    (folder / "model.json").write_text(json.dumps(about))
    model = load_model(folder)
    assert model.encoder.network.config._attn_implementation == "sdpa"
    assert distance(model.state_dict(), exported(trained)) == 0


def test_a_reference_that_became_a_path_on_windows_is_still_fetched(monkeypatch):
    monkeypatch.setattr(artifacts, "download_model", lambda *name: name)
    monkeypatch.setattr(artifacts, "_download", lambda name: name)
    assert artifacts.local_path(PureWindowsPath("hf://team/pets@v1")) == ("team/pets", "v1")
    assert artifacts.local_path(PureWindowsPath("wandb://team/zoo/pets")) == "team/zoo/pets:latest"
