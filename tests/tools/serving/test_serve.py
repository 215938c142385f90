"""`lockstep serve`: a real server on loopback, asked over HTTP."""

import base64
import io
import re
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import numpy as np
import pytest
import soundfile
from generated import logger_file, write_waves
from harness import (
    BIN,
    CLASSIFIER,
    Job,
    call,
    read_csv,
    tool,
    words,
    write_table,
)
from servers import MARKUP, long_beeps, post, serving, waves_with

from common import load_predictor


@pytest.mark.parametrize("kind", ["photos", "logs", "beeps"])
def test_the_api_answers_as_predict_does(runs, kind, tmp_path):
    run = runs(kind)
    file = sorted(own for own in (run.parents[1] / kind).rglob("*") if own.is_file())[-1]
    assert call(CLASSIFIER, "predict", run, "--data", file, "--output", tmp_path / "p.csv") == 0
    with serving(run) as client:
        answers = post(client, file).json()
        assert client.get("/health").json() == {"status": "ok", "recipe": "classifier", "step": 2}
        assert "/predict" in client.get("/openapi.json").json()["paths"]
    for answer, row in zip(answers, read_csv(tmp_path / "p.csv"), strict=True):
        assert (answer["label"], answer["unknown"]) == (row["label"], int(row["unknown"]))
        assert answer.get("start", 0) == float(row.get("start", 0))
        for name, chance in answer["probabilities"].items():
            assert chance == pytest.approx(float(row[f"p_{name}"]), abs=1e-5)


def test_the_other_recipes_answer_as_their_predictors_do(runs, pictures, sounds, recordings):
    images, (source, target) = sorted(pictures.glob("*/*"))[:2], sorted(recordings.glob("*/*"))[:2]
    for name in ("moco", "retrieval"):
        with serving(runs(name)) as client:
            vectors = [own["embedding"] for own in post(client, *images).json()]
        np.testing.assert_allclose(vectors, load_predictor(runs(name)).embed(images), atol=1e-5)
    clip = next(sounds.glob("*.wav"))
    with serving(runs("captioning")) as client:
        (caption,) = load_predictor(runs("captioning")).caption(clip)
        assert post(client, clip).json() == [{"name": clip.name, "caption": caption}]
    with serving(runs("vae")) as client:
        (answer,) = post(client, source, target).json()
        assert "target voice is missing" in post(client, source).json()["detail"]
    wave, rate = load_predictor(runs("vae")).convert(source, target)
    served, served_rate = soundfile.read(io.BytesIO(base64.b64decode(answer["wav"])))
    assert served_rate == rate
    np.testing.assert_allclose(served, wave, atol=1e-3)


@pytest.mark.parametrize("kind", ["photos", "logs", "beeps"])
def test_a_bad_file_gets_the_products_message(runs, kind, tmp_path):
    (tmp_path / "secret.csv").write_text("x,y\n" + "1,2\n" * 64)
    bad = {"a.png": b"", "a.wav": b"RIFF", "a.csv": b"\0\1", str(tmp_path / "secret.csv"): b""}
    with serving(runs(kind)) as client:
        for name, content in bad.items():
            response = client.post("/predict", files={"file": (name, content)})
            assert response.status_code == 400 and name in response.json()["detail"]
        assert client.post("/predict").status_code == 422
        assert client.get(f"/static-offline-docs/..{tmp_path}/secret.csv").status_code == 404


def test_the_token_the_name_and_the_size_are_checked(runs, photos, capsys):
    file = photos / "red/0.png"
    with serving(runs("photos"), token="sesame", max_bytes=20_000) as client:
        for path in ("/", "/health", "/docs", "/page.js"):
            assert client.get(path).status_code == 401
            assert client.get(path, auth=("anyone", "sesame")).status_code == 200
        assert post(client, file, headers={"Authorization": "Bearer no"}).status_code == 401
        client.headers["Authorization"] = "Bearer sesame"
        assert post(client, file).status_code == 200
        assert "--max-upload-mb" in post(client, *[file] * 9).json()["detail"]
        start = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.png"\r\n\r\n'
        form = {"Content-Type": "multipart/form-data; boundary=b"}
        unannounced = client.post("/predict", content=iter([start, bytes(30_000)]), headers=form)
        assert unannounced.status_code == 413
    with serving(runs("photos")) as client:
        assert client.get("/", headers={"Host": "other.example"}).status_code == 403
    assert tool("serve", runs("photos"), "--host 0.0.0.0") == 2
    assert "needs a token" in capsys.readouterr().err


def test_waiting_requests_are_one_batch_and_more_are_refused(runs, photos):
    files, sizes, may_go = sorted(photos.glob("*/0.png")), [], threading.Event()

    def hold_up(service):
        answer = service.answer
        service.answer = lambda own: (sizes.append(len(own)), may_go.wait(60), answer(own))[-1]

    with serving(runs("photos"), max_waiting=4, change=hold_up) as client:
        with ThreadPoolExecutor(5) as pool:
            first = pool.submit(post, client, files[0])
            while not sizes:
                time.sleep(0.01)
            others = [pool.submit(post, client, file) for file in files]
            while not any(own.done() for own in others):
                time.sleep(0.01)
            time.sleep(0.5)  # for the bodies of those that were let in
            may_go.set()
        responses = [own.result() for own in others]
        assert first.result().status_code == 200 and sizes == [1, 3]
        assert sorted(own.status_code for own in responses) == [200, 200, 200, 503]
        for file, response in zip(files, responses, strict=True):
            if response.is_success:
                (alone,) = post(client, file).json()
                assert response.json()[0]["probabilities"] == pytest.approx(
                    alone["probabilities"], abs=1e-5
                )


@pytest.mark.slow
def test_the_command_serves_keeps_no_upload_and_stops_on_sigterm(runs, pictures, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    command = words(BIN / "lockstep", "serve", runs("moco"), "--port 0")
    with Job(command, tmp_path / "log", tmp_path, TMPDIR=temporary) as job:
        job.until(lambda: "Ctrl-C" in job.output or job.process.poll() is not None)
        address = re.search(r"http://127.0.0.1:\d+", job.output)[0]
        padded = next(pictures.glob("*/*")).read_bytes() + bytes(3 << 20)  # which is spooled
        files = {"file": ("a.png", padded)}
        assert httpx.post(f"{address}/predict", files=files, trust_env=False).status_code == 200
        job.process.send_signal(signal.SIGTERM)
        assert job.wait() == 0 and job.output.endswith("Stopped.\n")
    assert [own.name for own in tmp_path.rglob("*") if own.is_file()] == ["log"]


def test_one_bad_file_or_row_costs_no_other_answer(runs, photos, tmp_path):
    (bad := tmp_path / "bad.png").write_bytes(b"no")
    with serving(runs("photos")) as client:
        first, failed, last = post(client, photos / "red/0.png", bad, photos / "blue/0.png").json()
    assert (first["label"], last["label"], failed["name"]) == (MARKUP, "blue", "bad.png")
    rows = {
        "row_3": ["abc"] * 32,
        "row_6": [1] * 40,
        "row_8": [""] * 31 + ["nan"],
        "row_9": [90] * 32,
    }
    with serving(runs("waves")) as client:
        clean = post(client, waves_with(tmp_path / "a.csv")).json()
        found = post(client, waves_with(tmp_path / "a.csv", **rows)).json()
    labels = {answer["name"]: answer["label"] for answer in found if "label" in answer}
    kept = [answer for number, answer in enumerate(clean) if f"row_{number + 2}" not in rows]
    assert labels == {answer["name"]: answer["label"] for answer in kept}
    errors = {n + 2: answer["error"] for n, answer in enumerate(found) if "error" in answer}
    assert list(errors) == [3, 6, 8, 9] and all(f"row {n}" in text for n, text in errors.items())


def test_a_bad_cell_of_a_recording_is_named_and_taken_as_missing(runs, tmp_path):
    file = logger_file(tmp_path / "a.csv", [("fast", 160)], np.random.default_rng(0))
    lines = file.read_text().splitlines()
    lines[50] = re.sub(",[^,]*", ",broken", lines[50], count=1)
    file.write_text("\n".join(lines))
    with serving(runs("logs")) as client:
        *windows, failed = post(client, file).json()
    assert {answer["label"] for answer in windows} == {"fast"} and "row 51" in failed["error"]


def test_a_bad_cell_does_not_hide_why_its_file_fails(runs, tmp_path):
    rows = ([n / 10, "broken" if n == 50 else n % 7] for n in range(160))
    with serving(runs("logs")) as client:
        response = post(client, write_table(tmp_path / "a.csv", ("time", "x"), *rows))
    assert response.status_code == 400 and "time, x, y" in response.json()["detail"]


def test_parameters_are_obeyed_or_refused(runs, recordings, photos):
    source, target = sorted(recordings.glob("*/*"))[:2]
    with serving(runs("vae")) as client:
        (answer,) = post(client, source, target, data={"pitch_shift": "3"}).json()
        assert post(client, source, target, params={"pitch_shift": "high"}).status_code == 422
        assert post(client, source, target, params={"pitch_shift": "99"}).status_code == 400
    shifted, _ = load_predictor(runs("vae")).convert(source, target, pitch_shift=3)
    served, _ = soundfile.read(io.BytesIO(base64.b64decode(answer["wav"])))
    np.testing.assert_allclose(served, shifted, atol=1e-3)
    with serving(runs("photos")) as client:
        for way in ("data", "params"):
            response = post(client, photos / "red/0.png", **{way: {"pitch_shift": "3"}})
            assert response.status_code == 422 and "pitch_shift" in response.json()["detail"]


def test_the_api_gives_events_and_explanations(runs, photos, tmp_path):
    log = logger_file(tmp_path / "a.csv", [("fast", 160), ("slow", 160)], np.random.default_rng(3))
    with serving(runs("beeps")) as client:
        (answer,) = post(client, long_beeps(tmp_path / "a.wav")).json()
        assert [event["label"] for event in answer["events"]] == ["low", "high"]
        assert [event["start"] for event in answer["events"]] == pytest.approx([1, 5], abs=0.5)
    with serving(runs("logs")) as client:
        (answer,) = post(client, log, params={"events": "true"}).json()
        assert [event["label"] for event in answer["events"]] == ["fast", "slow"]
    with serving(runs("photos")) as client:
        assert "explanation" not in post(client, photos / "red/0.png").json()[0]
        (answer,) = post(client, photos / "red/0.png", params={"explain": "true"}).json()
        assert base64.b64decode(answer["explanation"]).startswith(b"\x89PNG")


def watch(service, calls, may_go, is_held):
    """Note each call's items, and hold up those that `is_held`."""
    answer = service.answer

    def watched(items):
        calls.append([item.name for item in items])
        assert not is_held(items) or may_go.wait(60)
        return answer(items)

    service.answer = watched


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_an_explanation_holds_up_no_answer_and_ends_when_its_client_leaves(runs, photos):
    calls, may_go = [], threading.Event()
    change = partial(watch, calls=calls, may_go=may_go, is_held=lambda items: items[0].is_slow)
    first, second, third = (photos / f"red/{number}.png" for number in range(3))
    with serving(runs("photos"), change=change) as client:
        with pytest.raises(httpx.ReadTimeout):
            post(client, first, second, params={"explain": "true"}, timeout=1)
        until(lambda: calls)
        assert post(client, third).json()[0]["label"] == MARKUP
        may_go.set()
        assert "explanation" in post(client, third, params={"explain": "true"}).json()[0]
    assert calls == [["0.png"], ["2.png"], ["2.png"]]


def test_a_large_request_lets_others_have_their_turns(runs, tmp_path):
    calls, may_go = [], threading.Event()
    large = write_waves(tmp_path / "large.csv", [[]] * 200, header=())
    small = write_waves(tmp_path / "small.csv", [[]] * 5, header=())
    change = partial(watch, calls=calls, may_go=may_go, is_held=lambda items: True)
    with serving(runs("waves"), change=change) as client, ThreadPoolExecutor(2) as pool:
        many = pool.submit(post, client, large)
        until(lambda: calls)
        few = pool.submit(post, client, small)
        time.sleep(0.5)  # for it to be read
        may_go.set()
        assert (len(many.result().json()), len(few.result().json())) == (200, 5)
    assert "small.csv:0" not in calls[-1] and any("small.csv:0" in names for names in calls)


def test_a_stalled_upload_gives_up_its_place(runs, photos):
    with serving(runs("photos"), max_waiting=1, patience=0.5) as client:
        with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60) as stalled:
            stalled.sendall(
                b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000\r\n"
                b"Content-Type: multipart/form-data; boundary=b\r\n\r\n--b\r\n"
            )
            assert stalled.recv(100).startswith(b"HTTP/1.1 408")
        assert post(client, photos / "red/0.png").status_code == 200
