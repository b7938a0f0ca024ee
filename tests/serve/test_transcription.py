"""OpenAI's routes, through its own client."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import numpy as np
import openai
import pytest

import sonant
from sonant.audio.io import Audio
from sonant.cli.main import run
from sonant.serve.engine import BatchingEngine
from tests.helpers import eventually, random_sentences, speak_long, spoken_file, with_punctuator

ROUTE = "/v1/audio/transcriptions"


def client(server, key="any"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def post(server, content, headers=None, **fields):
    files = {"file": ("a.wav", content)}
    return httpx.post(server.url + ROUTE, files=files, data=fields, headers=headers, timeout=60)


def metric(server, name):
    lines = httpx.get(f"{server.url}/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def test_every_format_has_what_the_command_line_gives(serving, trained, tmp_path, capsys):
    samples, _ = speak_long([["cad", "ab"], ["dc"]] * 12, pause=1.2)  # Over one block.
    (path := tmp_path / "a.flac").write_bytes(Audio(samples, 16_000).encode())
    api = client(serving(trained))

    def ask(kind, **fields):
        return api.audio.transcriptions.create(file=path, model="x", response_format=kind, **fields)

    def printed(kind):
        run(["transcribe", str(trained.path), str(path), "--format", kind])
        return capsys.readouterr().out

    text, expected = printed("txt").strip(), sonant.load(trained).transcribe(path)
    assert text.startswith("cad ab dc") and ask("json").text == ask("text").strip() == text
    assert (ask("srt"), ask("vtt")) == (printed("srt"), printed("vtt"))
    verbose = ask("verbose_json", timestamp_granularities=["word", "segment"], language="xx")
    type(verbose).model_validate(verbose.model_dump())  # The client itself checks nothing.
    assert [(w.word, w.start) for w in verbose.words] == [(w.word, w.start) for w in expected.words]
    assert (
        " ".join(segment.text for segment in verbose.segments) == text and verbose.language == "xx"
    )
    *deltas, last = ask("json", stream=True, include=["logprobs"], temperature=0)
    assert "".join(event.delta for event in deltas) == last.text == text
    assert len(last.logprobs) == len(expected.words)
    assert [card.id for card in api.models.list()] == [api.models.retrieve(trained.path.name).id]


def test_a_request_can_ask_for_punctuation(serving, trained, tmp_path):
    server, content = serving(with_punctuator(trained, tmp_path)), spoken_file("bad ab cad")
    assert post(server, content).json()["text"] == "bad ab cad"
    result = post(server, content, punctuate="true", prompt="Cad", response_format="sonant_json")
    assert result.json()["text"] == "Bad, ab Cad." and "Bad, ab Cad." in result.json()["srt"]
    *deltas, _ = client(server).audio.transcriptions.create(
        file=content, model="x", stream=True, extra_body={"punctuate": True}
    )
    assert [event.delta for event in deltas] == ["Bad,", " ab", " Cad."]
    refusal = post(serving(trained), content, punctuate="true")
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "punctuate")


def test_a_server_that_punctuates_can_be_asked_not_to(serving, trained, tmp_path):
    server = serving(with_punctuator(trained, tmp_path), partial(sonant.load, punctuate=True))
    assert post(server, spoken_file("ab dc")).json()["text"] == "Ab dc?"
    assert post(server, spoken_file("ab dc"), punctuate="false").json()["text"] == "ab dc"


def test_a_prompt_and_keywords_are_boosted(serving, trained, monkeypatch):
    asked, varied = [], sonant.Recognizer.with_options
    monkeypatch.setattr(
        sonant.Recognizer, "with_options", lambda *a: asked.append(a[1]) or varied(*a)
    )
    result = client(serving(trained)).audio.transcriptions.create(
        file=spoken_file("cab"), model="x", prompt="Cab, in 2024, dab. ...", keywords=["bad cad"]
    )
    assert result.text == "cab" and asked == [("Cab", "dab", "bad cad")]


def test_mistakes_get_openai_s_errors(serving, trained, tmp_path, monkeypatch):
    (private := tmp_path / "private.wav").write_bytes(good := spoken_file("cad"))
    server = serving(trained)
    for content, fields, param in [
        (b"", {}, "file"),
        (good[:30], {}, "file"),
        (str(private).encode(), {}, "file"),
        (f"ffconcat version 1.0\nfile '{private}'\n".encode(), {}, "file"),
        (f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{private}\n".encode(), {}, "file"),
        (good, {"response_format": "xml"}, "response_format"),
        (good, {"temperature": 0.5}, "temperature"),
        (good, {"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        (good, {"known_speaker_names": ["a"]}, "known_speaker_names"),
        (good, {"prompt": "a" * 3000}, "prompt"),
        (good, {"keywords": ["Zoë"]}, "keywords"),
    ]:
        with pytest.raises(openai.BadRequestError) as caught:
            client(server).audio.transcriptions.create(file=content, model="x", **fields)
        assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")
    for body in (
        {"json": {}},
        {"content": b"-", "headers": {"Content-Type": "multipart/form-data"}},
    ):
        assert httpx.post(server.url + ROUTE, **body).status_code == 400
    assert "message" in httpx.get(f"{server.url}/nowhere").json()["error"]
    assert metric(server, f'sonant_requests_total{{route="{ROUTE}",status="400"}}') == 13


def test_what_is_too_large_or_too_long_is_refused(serving, trained, monkeypatch):
    server = serving(trained)
    monkeypatch.setattr("sonant.serve.guard.MAX_UPLOAD_BYTES", 50_000)
    monkeypatch.setattr("sonant.serve.guard.MAX_UPLOAD_SECONDS", 60)
    assert post(server, Audio(np.zeros(61 * 8000, "float32"), 8000).encode()).status_code == 413
    assert post(server, bytes(60_000)).status_code == 413
    start = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    unstated = httpx.post(
        server.url + ROUTE, content=iter([start, bytes(200_000)]), headers=headers
    )
    assert unstated.status_code == 413
    monkeypatch.setattr("sonant.serve.guard.IDLE_SECONDS", 0.1)
    for length, status in ((10**9, b"413"), (1000, b"408")):  # Before any of the body is sent.
        with socket.create_connection(server._listener.getsockname()) as plain:
            head = f"POST {ROUTE} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n"
            plain.sendall(f"{head}Content-Type: {headers['Content-Type']}\r\n\r\n".encode())
            assert plain.recv(100).split()[1] == status


def test_only_its_own_page_and_name_may_call(serving, trained):
    server, content = serving(trained), spoken_file("a")
    assert post(server, content, {"Origin": server.url}).status_code == 200
    for headers in (
        {"Origin": "http://other.test"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "other.test", "Origin": "http://other.test"},
        {"Host": "localhost.other.test"},
    ):
        assert post(server, content, headers).status_code == 403


def test_a_key_guards_all_but_the_page_and_the_health_check(serving, trained, capsys):
    server = serving(trained, key="right")
    assert client(server, "right").models.list().data
    with pytest.raises(openai.AuthenticationError):
        client(server, "wrong").models.list()
    statuses = {"/": 200, "/health": 200, "/page/main.js": 200, "/metrics": 401}
    assert {path: httpx.get(server.url + path).status_code for path in statuses} == statuses
    port = server.url.rpartition(":")[2]
    for options, message in (
        (["--host", "0.0.0.0"], "SONANT_API_KEY"),
        (["--port", port], "in use"),
    ):
        assert (
            run(["serve", str(trained.path), *options]) == 2 and message in capsys.readouterr().err
        )


def test_waiting_requests_share_a_batch_fill_the_queue_and_outlast_a_shutdown(
    serving, trained, monkeypatch
):
    monkeypatch.setattr("sonant.serve.engine.CONCURRENT_BATCHES", 1)
    server, gate, sizes, answer = serving(trained), threading.Event(), [], BatchingEngine._run_batch

    def blocking_run_batch(engine, batch, variant):
        sizes.append(len(batch))
        assert gate.wait(60)
        answer(engine, batch, variant)

    monkeypatch.setattr(BatchingEngine, "_run_batch", blocking_run_batch)
    monkeypatch.setattr("sonant.serve.guard.MAX_REQUESTS", 6)
    files = [spoken_file(" ".join(words)) for words in random_sentences(6)]
    with ThreadPoolExecutor(7) as pool:
        answers = [pool.submit(post, server, files[0])]
        eventually(lambda: sizes)
        with pytest.raises(httpx.ReadTimeout):  # This one is abandoned, and is never heard.
            httpx.post(server.url + ROUTE, files={"file": files[0]}, timeout=0.5)
        eventually(lambda: metric(server, "sonant_uploads") == 1)
        answers += [pool.submit(post, server, file) for file in files[1:]]
        eventually(lambda: metric(server, "sonant_uploads") == 6)
        assert post(server, files[0]).status_code == 429
        stopped = pool.submit(server.stop)
        eventually(lambda: not server.servers[0].is_serving())
        gate.set()
        stopped.result()
    expected = [hyp.text for hyp in sonant.load(trained).transcribe(files)]
    assert [answer.result().json()["text"] for answer in answers] == expected
    assert sum(sizes) == 6 and max(sizes) > 1


def test_what_is_lost_of_an_upload_is_told_and_never_learned(serving, trained, tmp_path):
    server, whole = serving(trained, corrections=tmp_path), spoken_file("cad ab dc")
    content, seconds = whole[: 44 + 2 * 17_600], (len(whole) - 44) / 2 / 16_000
    answer = post(server, content).json()
    assert (answer["text"], answer["lost"]) == ("cad ab", [[1.1, seconds]])
    headers = post(server, content, response_format="text").headers
    assert headers["Sonant-Lost-Audio"] == f"1.1-{seconds}"
    assert "lost" not in post(server, whole).json()
    files, fields = {"file": ("a.wav", content)}, {"text": "cad ab dc"}
    response = httpx.post(f"{server.url}/v1/corrections", files=files, data=fields)
    assert response.status_code == 400 and "is cut short" in response.text
