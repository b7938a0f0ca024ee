"""Measure the server under load, on loopback, with its clients on the same cores.

`uploads`: 32 clients send 2,000 of AN4's test clips. One in 20 is corrupt and one in 20 abandoned,
and a correction is undone half way, which swaps the model. `streams`: 50 callers speak at once.

python benchmarks/serving.py uploads|streams RUN
"""

import argparse
import asyncio
import itertools
import json
import random
import re
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import contextmanager

import httpx
import numpy as np
from common import SONANT, corpus, print_hardware
from websockets.asyncio.client import connect

import sonant
from sonant.audio.io import read_signal
from sonant.corpus.reader import read_corpus
from sonant.text.scoring import ErrorRates, UtteranceScore

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("kind", choices=["uploads", "streams"])
parser.add_argument("run")
parser.add_argument("--requests", type=int, default=2000)
parser.add_argument("--clients", type=int)
parser.add_argument("--seconds", type=float, default=60, help="of each stream")
parser.add_argument("--piece", type=float, default=0.08, help="seconds in a stream's message")
options, extra_args = parser.parse_known_args()
utterances = read_corpus(corpus("an4"), "test").utterances


@contextmanager
def serving(*arguments):
    """Start the server, yield its URL, and stop it when the context ends."""
    command = [*SONANT, "serve", options.run, "--port", "0", *arguments, *extra_args]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield httpx.URL(process.stdout.readline().strip())
        finally:
            process.terminate()


def metric(url, name):
    """Return the value of one of the server's Prometheus metrics."""
    return float(re.search(rf"(?m)^{name} (.*)", httpx.get(url.join("metrics")).text)[1])


def as_bytes(url, content):
    """Build an upload's raw HTTP request. A real client would use more CPU than the server."""
    request = httpx.Request("POST", url.join("v1/audio/transcriptions"), files={"file": content})
    headers = b"".join(b"%s: %s\r\n" % pair for pair in request.headers.raw)
    return b"POST %s HTTP/1.1\r\n%s\r\n%s" % (request.url.raw_path, headers, request.read())


async def upload(url, files, expected):
    """Send the uploads, and return the clips per second, counts, memory samples and latencies."""
    requests, corrupt = [as_bytes(url, file) for file in files], as_bytes(url, files[0][:60])
    numbers, counts, memory, latencies = iter(range(options.requests)), Counter(), [], []

    async def client():
        reader, writer = await asyncio.open_connection(url.host, url.port)
        for number in numbers:
            index, started = number % len(files), time.perf_counter()
            if number == options.requests // 2:
                await asyncio.to_thread(httpx.delete, url.join("v1/corrections/1"))
            if number % (options.requests // 4) == options.requests // 4 - 1:
                resident = await asyncio.to_thread(metric, url, "process_resident_memory_bytes")
                memory.append(round(resident / 1e6))
            if number % 20 == 7:
                writer.write(requests[index][: len(requests[index]) // (1 + number // 20 % 2)])
                writer.close()
                reader, writer = await asyncio.open_connection(url.host, url.port)
                counts["abandoned"] += 1
                continue
            writer.write(corrupt if number % 20 == 13 else requests[index])
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            body = await reader.readexactly(int(re.search(r"content-length: (\d+)", head)[1]))
            counts[status := head.split()[1]] += 1
            if status == "200":
                counts["wrong"] += json.loads(body)["text"] not in expected[index]
                latencies.append(time.perf_counter() - started)

    started = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(options.clients or 32)))
    return counts["200"] / (time.perf_counter() - started), counts, memory, latencies


def uploads():
    """Measure concurrent uploads, during which the model is swapped, against offline decoding."""
    files = [utt.audio.source.open().read() for utt in utterances]
    with (
        tempfile.TemporaryDirectory() as folder,
        serving("--learn", "--corrections", folder) as url,
    ):
        recognizer, route = sonant.load(options.run), url.join("v1/corrections")
        before = recognizer.transcribe(files)
        wrong_index = next(n for n, utt in enumerate(utterances) if before[n].text != utt.text)
        httpx.post(
            route, files={"file": files[wrong_index]}, data={"text": utterances[wrong_index].text}
        )
        while httpx.get(route).json()["data"][0]["status"] in ("waiting", "learning"):
            time.sleep(0.5)
        after = sonant.load(f"{folder}/learning/00001.sonant").transcribe(files)
        started = time.perf_counter()
        recognizer.transcribe(list(itertools.islice(itertools.cycle(files), options.requests)))
        offline = options.requests / (time.perf_counter() - started)
        expected = [{a.text, b.text} for a, b in zip(before, after, strict=True)]
        served, counts, memory, latencies = asyncio.run(upload(url, files, expected))
        swaps = metric(url, "sonant_model_swaps_total") - 1
    print(f"{dict(counts)}; {swaps:g} swap; MB after each quarter: {memory}")
    print(f"{served:.0f} clips a second against {offline:.0f} offline ({served / offline:.0%})")
    print(f"answered in {np.percentile(latencies, [50, 99]).round(3)} s (median, 99%)")


async def speak(url, seed, clips):
    """Stream clips in real time, and return each result's delay in seconds and the score."""
    order = random.Random(seed).sample(clips, len(clips))
    count = (
        np.searchsorted(np.cumsum([len(clip) for _, clip in order]), 16_000 * options.seconds) + 1
    )
    samples = (np.concatenate([clip for _, clip in order[:count]]) * 32767).astype("<i2")
    await asyncio.sleep(seed / 50)
    async with connect(f"ws://{url.netloc.decode()}/v1/audio/stream", proxy=None) as socket:
        await socket.recv()
        started, size, delays, hyps = time.perf_counter(), round(16_000 * options.piece), [], []

        async def send():
            for offset in range(0, len(samples), size):
                await asyncio.sleep(started + (offset + size) / 16_000 - time.perf_counter())
                await socket.send(samples[offset : offset + size].tobytes())
            await socket.send("end")

        sending = asyncio.create_task(send())
        async for message in socket:
            event = json.loads(message)
            delays.append(
                time.perf_counter() - started - event.get("duration", len(samples) / 16_000)
            )
            if event["type"] == "final":
                hyps.append(event["text"])
        await sending
    ref = " ".join(text for text, _ in order[:count])
    return delays, UtteranceScore(str(seed), ref, " ".join(hyps))


def streams():
    """Measure the delay and the WER of many simultaneous streams."""
    clips = [(utt.text, read_signal(utt.audio).resample(16_000)) for utt in utterances]

    async def everyone(url):
        return await asyncio.gather(*(speak(url, n, clips) for n in range(options.clients or 50)))

    with serving() as url:
        delays, scores = zip(*asyncio.run(everyone(url)), strict=True)
    spread = np.percentile(np.concatenate(delays), [50, 99, 100]).round(2)
    print(f"{len(delays)} streams: results are {spread} s behind the audio (median, 99%, most)")
    final_delay = max(stream_delays[-1] for stream_delays in delays)
    print(f"at the end, {final_delay:.2f} s; WER {ErrorRates(scores).wer:.2f}%")


print_hardware()
globals()[options.kind]()
