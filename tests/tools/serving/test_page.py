"""The page of `lockstep serve`, in a real browser."""

import re
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import numpy as np
import pytest
import soundfile
from generated import RATE, beep, logger_file, write_waves
from harness import (
    CLASSIFIER,
    MOCO,
    RETRIEVAL,
    VAE,
    call,
    read_csv,
    train,
    write_table,
)
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from servers import MARKUP, long_beeps, serving, waves_with

from common import load_predictor


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    flags = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=flags)


@contextmanager
def page_of(browser, run, gallery=None, path="", width=1280, **limits):
    """A page that may ask no other host, open no dialog, and raise no error."""
    faults = []
    viewport = {"width": width, "height": 800}
    with serving(run, gallery, **limits) as client, browser.new_page(viewport=viewport) as page:
        own = ("http://127.0.0.1:", "data:", "blob:")
        page.on("request", lambda r: r.url.startswith(own) or faults.append(r.url))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("pageerror", faults.append)
        page.goto(f"{client.base_url}{path}")
        yield page
    assert faults == []


def finished(page):
    """Wait for all answers, and for their pictures and sounds. Return the cards."""
    expect(page.locator("#status")).to_have_text(re.compile(r"^[\d,]+ answers?"), timeout=60_000)
    page.wait_for_function(
        """() => [...document.images].every(image => image.naturalWidth) &&
            [...document.querySelectorAll("audio")].every(sound => sound.duration > 0.1)"""
    )
    return page.locator("article")


def cards_for(page, **files):
    for name, file in files.items():
        page.set_input_files(f"input[name={name}]", file)
    return finished(page)


def downloaded(page, text, folder):
    with page.expect_download() as download:
        page.get_by_text(text).first.click()
    download.value.save_as(path := folder / download.value.suggested_filename)
    return path


def drop(page, path, x, y):
    """Drop a file or a folder as a desktop does."""
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(path)], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": x, "y": y, "data": data})


def test_an_answer_comes_first_is_explained_on_request_and_keeps_text_as_text(
    browser, runs, photos
):
    with page_of(browser, runs("photos")) as page:
        assert page.title() == page.inner_text("h1") == "Classify pictures"
        content = (photos / "red/0.png").read_bytes()
        card = cards_for(page, file={"name": f"{MARKUP}.png", "mimeType": "", "buffer": content})
        assert card.locator("h2").inner_text() == MARKUP and MARKUP in page.inner_text(".about")
        assert page.get_by_role("status").inner_text() == f"1 answer: {MARKUP}"
        assert (card.locator("progress").count(), card.locator("img").count()) == (4, 1)
        page.get_by_text("Show what decided").click()
        expect(card.locator("img")).to_have_count(2, timeout=60_000)
        cards_for(page, file={"name": f"{MARKUP}.png", "mimeType": "", "buffer": b"no"})
        expect(page.locator(".error")).to_contain_text(f"{MARKUP}.png")


def test_an_answer_never_outlives_its_input(browser, runs, photos, tmp_path):
    scan = tmp_path / "scan.png"
    with page_of(browser, runs("photos")) as page:
        for colour in ("blue", None, "green"):
            scan.write_bytes((photos / f"{colour}/0.png").read_bytes() if colour else b"no")
            assert cards_for(page, file=scan).locator("h2").all_inner_texts() == [colour] * bool(
                colour
            )
            assert page.locator(".error").count() == (colour is None)
            assert page.input_value("input[name=file]") == ""  # so the same name is a change


@pytest.mark.parametrize("way", ["files", "chosen folder", "dropped folder", "zip"])
def test_many_pictures_get_thumbnails_and_the_csv_of_predict(browser, runs, photos, tmp_path, way):
    (folder := tmp_path / "new").mkdir()
    for number, file in enumerate(sorted(photos.glob("*/*")) * 2):
        shutil.copy(file, folder / f"{number:02}.png")
    assert (
        call(
            CLASSIFIER, "predict", runs("photos"), "--data", folder, "--output", tmp_path / "p.csv"
        )
        == 0
    )
    (folder / "bad.png").write_bytes(b"no")
    (folder / ".DS_Store").write_bytes(b"no")
    with page_of(browser, runs("photos")) as page:
        if way == "dropped folder":
            drop(page, folder, 20, 700)  # beside the box
        elif way == "chosen folder":
            page.set_input_files("[webkitdirectory]", folder)
        else:
            zipped = shutil.make_archive(tmp_path / "all", "zip", folder)
            page.set_input_files(
                "input[name=file]", zipped if way == "zip" else sorted(folder.iterdir())
            )
        assert finished(page).locator("img").count() == 48
        assert page.inner_text("#status") == "48 answers, and 1 problem"
        assert "bad.png" in page.inner_text(".error")
        assert page.evaluate("[progress.value, progress.max]") == [49, 49]
        ours = read_csv(downloaded(page, "predictions.csv", tmp_path))
    for row, theirs in zip(ours, read_csv(tmp_path / "p.csv"), strict=True):
        assert list(row) == list(theirs) and list(row.values())[:2] == list(theirs.values())[:2]
        assert float(row["confidence"]) == pytest.approx(float(theirs["confidence"]), abs=1e-4)


def test_a_file_that_is_too_large_fails_alone(browser, runs, photos, tmp_path):
    (large := tmp_path / "large.png").write_bytes(bytes(30_000))
    with page_of(browser, runs("photos"), max_bytes=20_000) as page:
        assert cards_for(page, file=[large, *sorted(photos.glob("blue/*"))]).count() == 6
        assert "large.png is too large" in page.inner_text(".error")


def test_an_unknown_input_is_called_that(browser, runs, tmp_path):
    Image.new("RGB", (40, 40), "white").save(tmp_path / "white.png")
    with page_of(browser, runs("photos")) as page:
        assert cards_for(page, file=tmp_path / "white.png").locator("h2").inner_text() == "Unknown"
    soundfile.write(tmp_path / "a.wav", beep("high", np.random.default_rng(0)), RATE)
    with page_of(browser, runs("normal")) as page:
        assert page.inner_text("h1") == "Find unusual sounds"
        assert cards_for(page, file=tmp_path / "a.wav").locator("h2").inner_text()[:7] == "Unusual"


def test_a_table_is_described_and_its_errors_name_columns_and_rows(browser, runs, tmp_path):
    wrong = write_table(tmp_path / "wrong.csv", ("time", "speed"), *([n, n % 7] for n in range(99)))
    with page_of(browser, runs("logs")) as page:
        assert "a row for each time step, and the columns time, x, y" in page.inner_text(".about")
        assert downloaded(page, "an empty table", tmp_path).read_text() == "time,x,y\n"
        cards_for(page, file=wrong)
        error = page.inner_text(".error")
        assert "time, speed" in error and "time, x, y" in error and "--" not in error
    with page_of(browser, runs("waves")) as page:
        card = cards_for(
            page, file=waves_with(tmp_path / "a.csv", row_3=["abc"] * 32, row_9=[90] * 32)
        )
        rows = [f"row {number}" for number in range(2, 14) if number not in (3, 9)]
        assert card.locator("td:first-child").all_inner_texts() == rows
        error = page.inner_text(".error")
        assert "row 3" in error and "row 9" in error and "force" not in error
        page.get_by_text("Answer anyway").click()
        expect(page.locator("#status")).to_have_text("11 answers, and 1 problem")


def test_a_number_has_its_name_and_all_its_digits(browser, runs, tmp_path):
    file = write_waves(tmp_path / "a.csv", [[]], [0.6], header=())
    with page_of(browser, runs("prices")) as page:
        assert page.inner_text("h1") == "Estimate price from series"
        (value,) = load_predictor(runs("prices")).predict(file)
        assert f"price: {value:,.0f}" in cards_for(page, file=file).inner_text()


def test_a_long_recordings_events_have_units_and_play(browser, runs, tmp_path):
    log = logger_file(tmp_path / "a.csv", [("fast", 160), ("slow", 160)], np.random.default_rng(3))
    with page_of(browser, runs("logs")) as page:
        assert cards_for(page, file=log).locator("td:nth-child(3)").all_inner_texts() == [
            "fast",
            "slow",
        ]
    with page_of(browser, runs("beeps")) as page:
        card = cards_for(page, file=long_beeps(tmp_path / "a.wav"))
        assert card.locator("td:nth-child(3)").all_inner_texts() == ["low", "high"]
        assert card.locator("td").first.inner_text().endswith(" s")
        card.get_by_text("high").click()
        page.wait_for_function("() => document.querySelectorAll('.event audio')[1].currentTime > 0")
        events = read_csv(downloaded(page, "events.csv", tmp_path))
        assert [event["label"] for event in events] == ["low", "high"]


@pytest.mark.parametrize("script", [MOCO, RETRIEVAL], ids=lambda script: script.stem)
def test_the_nearest_pictures_follow_the_index(browser, runs, pictures, script, tmp_path):
    run, file, index = runs(script.stem), next(pictures.glob("3/*")), tmp_path / "index"
    assert call(script, "index", run, "--data", pictures, "--output", index) == 0
    with page_of(browser, run, index) as page:
        card = cards_for(page, file=file)
        assert card.locator("h2").inner_text() == "Nearest: 3" and card.locator("img").count() == 11
        assert "Similarity 1.00" in card.inner_text() and "Similarity is 1 for" in card.inner_text()
        assert call(script, "index", run, "--remove 3 --output", index) == 0
        assert "3/" not in cards_for(page, file=file).locator(".hits").inner_text()
    with page_of(browser, run) as page:
        assert "An embedding of" in cards_for(page, file=file).inner_text()


def test_a_sound_plays_beside_its_caption(browser, runs, sounds):
    clip = next(sounds.glob("*.wav"))
    with page_of(browser, runs("captioning")) as page:
        card = cards_for(page, file=clip)
        assert [card.locator("h2").inner_text()] == load_predictor(runs("captioning")).caption(clip)
        assert card.locator("audio").count() == 1


def test_a_conversion_names_its_targets_and_obeys_its_controls(browser, runs, recordings, tmp_path):
    source, first, second = sorted(recordings.glob("*/*"))[:3]
    soundfile.write(silent := tmp_path / "silent.wav", np.zeros(RATE), RATE)
    voice = tmp_path / "alto.voice"
    assert call(VAE, "prepare", runs("vae"), "--target", first, "--output", voice) == 0
    with page_of(browser, runs("vae")) as page:
        card = cards_for(page, file=source, target=[silent, first, second])
        assert card.locator("h2").inner_text() == f"In the voice of {first.name}, {second.name}"
        assert "silent.wav is silent" in card.locator(".warning").inner_text()
        assert card.locator("audio").count() == 4
        cards_for(page, target=voice)
        page.fill("input[name=pitch_shift]", "4")
        page.check("input[name=keep_melody]")
        finished(page)
        file = downloaded(page, "Download", tmp_path)
        assert cards_for(page, file=silent).count() == 0 and "is silent" in page.inner_text(
            ".error"
        )
    assert file.name == f"{source.stem}-as-alto.wav"
    expected, _ = load_predictor(runs("vae")).convert(
        source, voice, pitch_shift=4, keep_melody=True
    )
    np.testing.assert_allclose(soundfile.read(file)[0], expected, atol=1e-3)


WATCH_THE_MICROPHONE = """() => {
  const devices = navigator.mediaDevices, open = devices.getUserMedia.bind(devices);
  window.tracks = [];
  devices.getUserMedia = async (wishes) => {
    const stream = await open(wishes);
    tracks.push(...stream.getTracks().map((track) => [track, track.getSettings()]));
    return stream;
  };
}"""


def test_a_double_click_records_once_without_filters_and_stop_frees_the_microphone(browser, runs):
    with page_of(browser, runs("captioning")) as page:
        page.evaluate(WATCH_THE_MICROPHONE)
        page.get_by_role("button", name="Record").dblclick()
        page.get_by_role("button", name="Stop").wait_for()
        page.wait_for_timeout(1200)
        page.get_by_role("button", name="Stop").click()
        assert finished(page).locator("audio").count() == 1
        ((state, settings),) = page.evaluate(
            "tracks.map(([t, settings]) => [t.readyState, settings])"
        )
    filters = "noiseSuppression", "echoCancellation", "autoGainControl"
    assert state == "ended" and [settings[name] for name in filters] == [False] * 3


def test_a_gallery_is_searched_by_text(browser, photos, tmp_path, run, toy_rival):
    train("retrieval", run, "--data", photos, "--steps 2 --views 0")
    assert call("retrieval", "index", run, "--data", photos, "--output", tmp_path / "index") == 0
    with page_of(browser, run, tmp_path / "index") as page:
        page.fill("input[name=text]", MARKUP)
        page.keyboard.press("Enter")
        card = cards_for(page)
        assert card.locator(".name").inner_text() == MARKUP and card.locator("img").count() == 10
        card = cards_for(page, file=photos / "red/0.png")
        expect(card.locator("h2")).to_have_text("Nearest: red")


@contextmanager
def proxy_to(address):
    """Yield the address of a proxy that takes `/team/model` off each path, and tells nobody."""

    class Proxy(BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith("/team/model/"):
                return self.send_error(404)
            answer = httpx.request(
                self.command,
                address + self.path.removeprefix("/team/model/"),
                content=self.rfile.read(int(self.headers.get("Content-Length", 0))),
                headers={"Content-Type": self.headers.get("Content-Type", "")},
                trust_env=False,
            )
            self.send_response(answer.status_code)
            self.send_header("Content-Type", answer.headers["Content-Type"])
            self.end_headers()
            self.wfile.write(answer.content)

        do_GET = do_POST = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/team/model/"
        finally:
            server.shutdown()


def test_the_page_and_try_it_out_work_behind_a_prefix(browser, runs, photos):
    with page_of(browser, runs("photos")) as page, proxy_to(page.url) as address:
        page.goto(address)
        assert cards_for(page, file=photos / "blue/0.png").locator("h2").inner_text() == "blue"
        page.get_by_text("the API").click()
        page.get_by_text("/predict").first.click()
        page.get_by_role("button", name="Try it out").click()
        assert "target" not in page.inner_text(".opblock-post")
        page.set_input_files(".opblock-post input[type=file]", photos / "blue/0.png")
        page.get_by_role("button", name="Execute").click()
        expect(page.locator(".live-responses-table")).to_contain_text('"label": "blue"')


BROKEN_WORDS = """() => {
  const broken = [], texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    for (const word of texts.currentNode.data.matchAll(/[\\w.,%]+/g)) {
      const range = new Range();
      range.setStart(texts.currentNode, word.index);
      range.setEnd(texts.currentNode, word.index + word[0].length);
      if (range.getClientRects().length > 1) broken.push(word[0]);
    }
  }
  return broken;
}"""


@pytest.mark.parametrize("width", [360, 1280])
def test_no_word_breaks_and_nothing_overflows(browser, runs, photos, tmp_path, width):
    files = {"photos": photos / "blue/0.png", "beeps": long_beeps(tmp_path / "a.wav")}
    for kind, file in (files | {"waves": waves_with(tmp_path / "a.csv")}).items():
        with page_of(browser, runs(kind), width=width) as page:
            cards_for(page, file=file)
            assert page.evaluate(BROKEN_WORDS) == []
            assert page.evaluate("document.documentElement.scrollWidth") <= width
