"""The web page, in Chromium."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from sonant.audio.io import Audio
from tests.helpers import speak_long, spoken_file, with_punctuator

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
expect.set_options(timeout=60_000)


@contextmanager
def visiting(url, *flags, **options):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=flags)
        page, errors, addresses = browser.new_page(**options), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: addresses.append(request.url))
        page.goto(url)
        yield page
        assert not errors and all(
            address.removeprefix("blob:").startswith(url) for address in addresses
        )


def upload(page, name, content):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Choose a file").press("Enter")
    chooser.value.set_files({"name": name, "mimeType": "audio/wav", "buffer": content})


def test_upload_correct_teach_and_undo_by_keyboard(serving, trained, tmp_path):
    with visiting(serving(trained, corrections=tmp_path).url) as page:
        upload(page, "notes.txt", b"no audio")
        expect(page.get_by_role("alert")).to_contain_text("not readable as audio")
        upload(page, name := "<img src=x onerror=alert(1)>.wav", spoken_file("dead ab"))
        expect(page.locator("#name")).to_have_text(name)
        expect(page.locator("#alternatives li").first).to_be_visible()
        before, words = page.locator("#text").input_value(), page.locator("#words")
        assert before != "dead ab" and before.endswith(" ab")

        words.get_by_role("button").first.press("End")
        page.keyboard.press("Enter")
        page.wait_for_function("() => document.querySelector('#play').textContent === 'Pause'")
        with page.expect_download() as download:
            page.get_by_role("button", name="SRT").press("Enter")
        assert "-->" in (srt := download.value.path().read_text()) and before in srt

        page.get_by_label("What was said").fill("dead <b>ab</b>")
        page.keyboard.press("Enter")
        expect(page.locator("#corrections li")).to_contain_text("validation WER 0.0% → 0.0%")
        expect(words).to_have_text("dead ab")
        assert not page.locator("main img, main b").count()
        page.get_by_role("button", name="Undo").press("Enter")
        expect(words).to_have_text(before)


def test_a_checkbox_adds_capitals_and_punctuation(serving, trained, tmp_path):
    with visiting(serving(with_punctuator(trained, tmp_path)).url) as page:
        upload(page, "a.wav", spoken_file("bad ab cad"))
        expect(page.locator("#words")).to_have_text("bad ab cad")
        page.get_by_label("Capitals and punctuation").check()
        expect(page.locator("#words")).to_have_text("Bad, ab Cad.")


def test_recording_shows_live_words_on_a_phone_with_a_key(serving, streaming, tmp_path):
    (sound := tmp_path / "said.wav").write_bytes(
        Audio(speak_long([["cad", "ab"]], pause=1.2)[0], 16_000).encode("WAV")
    )
    flags = "--use-fake-device-for-media-stream", f"--use-file-for-fake-audio-capture={sound}"
    phone = {"viewport": {"width": 360, "height": 700}, "permissions": ["microphone"]}
    with visiting(serving(streaming, key="a/key=").url, *flags, **phone) as page:
        page.get_by_label("API key").fill("a/key=")
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Record").click()
        expect(page.locator("#settled")).to_contain_text("cad ab")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("#words")).to_contain_text("cad ab")
        expect(page.locator("#correct")).to_be_hidden()
        expect(page.get_by_label("Capitals and punctuation")).to_be_hidden()
        assert page.evaluate("() => document.documentElement.scrollWidth") <= 360
