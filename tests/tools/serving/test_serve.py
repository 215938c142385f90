"""`lockstep serve`: a real server on loopback, asked over HTTP and in a real browser."""

import base64
import io
import re
import shutil
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import numpy as np
import pytest
import soundfile
from generated import RATE, beep, logger_file
from harness import (
    BIN,
    CAPTIONING,
    CLASSIFIER,
    LIGHTER,
    MOCO,
    RETRIEVAL,
    TINY_VAE,
    VAE,
    Job,
    call,
    read_csv,
    tool,
    train,
    words,
)
from playwright.sync_api import expect, sync_playwright

from common import load_predictor
from common.tools.serving.app import Limits, make_server
from common.tools.serving.serve import service_of

MARKUP = "<img src=x onerror=alert(1)>"


@contextmanager
def serving(run, gallery=None, token=None, max_bytes=10**7, max_waiting=32, change=None):
    predictor = load_predictor(run)
    service = service_of(predictor, gallery)
    if change:
        change(service)
    limits = Limits("127.0.0.1", token, max_bytes, max_waiting)
    server = make_server(service, predictor.exported, limits)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            address = f"http://127.0.0.1:{listener.getsockname()[1]}"
            with httpx.Client(base_url=address, timeout=60, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def post(client, *paths, **options):
    files = [("file", (path.name, path.read_bytes())) for path in paths]
    return client.post("/predict", files=files, **options)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, photos, pictures, recordings, sounds, tiny_model):
    """name -> a small run, made when it is first asked for."""
    folder, rng = tmp_path_factory.mktemp("served"), np.random.default_rng(0)
    shutil.copytree(photos, folder / "photos")
    (folder / "photos/red").rename(folder / "photos" / MARKUP)
    for subject in "abc":
        logger_file(folder / f"logs/{subject}.csv", [("slow", 160), ("fast", 160)], rng, subject)
    for name, take in ((name, take) for name in ("low", "high") for take in range(8)):
        (folder / "beeps" / name).mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / f"beeps/{name}/{take}.wav", beep(name, rng), RATE)
    whisper, short = tiny_model("whisper"), "--preset small --steps 2 --batch-size 6"
    ways = {
        "photos": (CLASSIFIER, folder / "photos", "--steps 2 --backbone", tiny_model("dinov2")),
        "logs": (CLASSIFIER, folder / "logs", "--steps 2 --network rocket --window 32"),
        "beeps": (CLASSIFIER, folder / "beeps", "--steps 2 --no-group-related --encoder", whisper),
        "retrieval": (RETRIEVAL, pictures, short, LIGHTER["retrieval"]),
        "moco": (MOCO, pictures, short, LIGHTER["moco"]),
        "captioning": (CAPTIONING, sounds, short, LIGHTER["captioning"]),
        "vae": (VAE, recordings, "--preset small --val-fraction 0", TINY_VAE),
    }

    def run_of(name):
        script, *flags = ways[name]
        run = folder / "runs" / name
        return run if run.exists() else train(script, run, "--data", *flags)

    return run_of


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


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    flags = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=flags)


@contextmanager
def page_of(browser, run, gallery=None, path=""):
    """A page that may ask no other host, open no dialog, and raise no error."""
    faults = []
    with serving(run, gallery) as client, browser.new_page() as page:
        own = (str(client.base_url), "data:", "blob:")
        page.on("request", lambda r: r.url.startswith(own) or faults.append(r.url))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("pageerror", faults.append)
        page.goto(f"{client.base_url}{path}")
        yield page
    assert faults == []


def cards_for(page, **files):
    for name, file in files.items():
        page.set_input_files(f"input[name={name}]", file)
    page.wait_for_selector("article, .error")
    assert page.inner_text("#status") == ""
    page.wait_for_function(
        """() => [...document.images].every(image => image.naturalWidth) &&
            [...document.querySelectorAll("audio")].every(sound => sound.duration > 0.1)"""
    )
    return page.locator("article")


def test_the_page_shows_a_pictures_answer_and_keeps_text_as_text(browser, runs, photos):
    with page_of(browser, runs("photos")) as page:
        content = (photos / "red/0.png").read_bytes()
        card = cards_for(page, file={"name": f"{MARKUP}.png", "mimeType": "", "buffer": content})
        assert card.locator("h2").inner_text() == MARKUP and MARKUP in page.inner_text(".about")
        assert (card.locator("progress").count(), card.locator("img").count()) == (4, 1)
        page.set_input_files("input", {"name": f"{MARKUP}.png", "mimeType": "", "buffer": b"no"})
        expect(page.locator(".error")).to_contain_text(f"{MARKUP}.png")
    with page_of(browser, runs("photos"), path="/docs") as page:
        page.get_by_text("/predict").first.wait_for()


def test_the_page_shows_a_long_recordings_events(browser, runs, tmp_path):
    rng = np.random.default_rng(3)
    wave = rng.normal(0, 0.002, 8 * RATE)
    wave[RATE : 2 * RATE], wave[5 * RATE : 6 * RATE] = beep("low", rng), beep("high", rng)
    soundfile.write(tmp_path / "a.wav", wave, RATE)
    logger_file(tmp_path / "a.csv", [("fast", 160), ("slow", 160)], rng)
    for kind, name, labels in (("beeps", "a.wav", "low high"), ("logs", "a.csv", "fast slow")):
        with page_of(browser, runs(kind)) as page:
            card = cards_for(page, file=tmp_path / name)
            assert card.locator("td:nth-child(3)").all_inner_texts() == labels.split()


@pytest.mark.parametrize("script", [MOCO, RETRIEVAL], ids=lambda script: script.stem)
def test_the_page_shows_the_nearest_pictures(browser, runs, pictures, script, tmp_path):
    run, file = runs(script.stem), next(pictures.glob("3/*"))
    assert call(script, "index", run, "--data", pictures, "--output", tmp_path / "index") == 0
    with page_of(browser, run, tmp_path / "index") as page:
        card = cards_for(page, file=file)
        assert card.locator("h2").inner_text() == "Nearest: 3" and card.locator("img").count() == 11
    with page_of(browser, run) as page:
        assert "An embedding of" in cards_for(page, file=file).inner_text()


def test_the_page_plays_a_sound_beside_its_caption(browser, runs, sounds):
    clip = next(sounds.glob("*.wav"))
    with page_of(browser, runs("captioning")) as page:
        card = cards_for(page, file=clip)
        assert [card.locator("h2").inner_text()] == load_predictor(runs("captioning")).caption(clip)
        assert card.locator("audio").count() == 1


def test_the_page_records_a_source_and_offers_its_conversion(browser, runs, recordings):
    with page_of(browser, runs("vae")) as page:
        page.get_by_role("button", name="Record").first.click()
        page.get_by_role("button", name="Stop").wait_for()
        page.wait_for_timeout(1200)
        page.get_by_role("button", name="Stop").click()
        card = cards_for(page, target=next(recordings.glob("*/*")))
        assert card.locator("audio").count() == 3
        with page.expect_download() as download:
            card.get_by_text("Download").click()
        assert soundfile.info(download.value.path()).duration > 0.5


def test_the_page_searches_a_gallery_by_text(browser, photos, tmp_path, run, toy_rival):
    train("retrieval", run, "--data", photos, "--steps 2 --views 0")
    assert call("retrieval", "index", run, "--data", photos, "--output", tmp_path / "index") == 0
    with page_of(browser, run, tmp_path / "index") as page:
        page.fill("input[name=text]", MARKUP)
        page.keyboard.press("Enter")
        card = cards_for(page)
        assert card.locator(".name").inner_text() == MARKUP and card.locator("img").count() == 10
        card = cards_for(page, file=photos / "red/0.png")
        expect(card.locator("h2")).to_have_text("Nearest: red")
