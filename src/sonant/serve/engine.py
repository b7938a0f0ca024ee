"""The model being served, and the threads on which uploads share its batches."""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from queue import Empty, SimpleQueue

from sonant.audio.reading import Audio
from sonant.errors import SonantError
from sonant.recognition.recognizer import Recognizer
from sonant.recognition.transcript import Transcript
from sonant.serve.metrics import Metrics

Variant = tuple[tuple[str, ...], int]
"""Phrases to boost, and how many transcripts are wanted."""
_VARIANTS_KEPT = 8
BATCHES_AT_ONCE = 2
"""Of short recordings. One runs its model while the other holds Python's lock."""


@dataclass
class _Job:
    audio: Audio | bytes
    variant: Variant
    result: Future[Transcript] = field(default_factory=Future)


class Engine:
    def __init__(self, recognizer: Recognizer, metrics: Metrics) -> None:
        self._metrics = metrics
        self._use(recognizer)
        # Long recordings have a line of their own, so that they do not hold up short ones.
        self._lines = [(SimpleQueue[_Job](), ThreadPoolExecutor(n)) for n in (BATCHES_AT_ONCE, 1)]

    def swap(self, recognizer: Recognizer) -> None:
        """A batch or a stream that has begun keeps the model that it has."""
        self._use(recognizer)
        self._metrics.swaps.inc()

    def _use(self, recognizer: Recognizer) -> None:
        recognizer._warm_up()
        self._varied: Callable[..., Recognizer] = lru_cache(_VARIANTS_KEPT)(recognizer._varied)
        self.recognizer = recognizer

    async def transcribe(self, audio: Audio | bytes, variant: Variant) -> Transcript:
        """Nothing waits for a batch to fill: one is whatever came during the last."""
        jobs, thread = self._lines[isinstance(audio, bytes)]
        jobs.put(job := _Job(audio, variant))
        thread.submit(self._drain, jobs)
        try:
            return await asyncio.wrap_future(job.result)
        except asyncio.CancelledError:
            job.audio = b""  # It no longer counts against the limits, so it must hold nothing.
            raise

    def _drain(self, jobs: SimpleQueue[_Job]) -> None:
        batches: dict[Variant, list[_Job]] = {}
        with suppress(Empty):
            for _ in range(jobs.qsize()):
                job = jobs.get_nowait()
                if job.result.set_running_or_notify_cancel():  # Unless its caller has gone.
                    batches.setdefault(job.variant, []).append(job)
        for variant, batch in batches.items():
            self._metrics.batches.observe(len(batch))
            self._answer(batch, variant)

    def _answer(self, batch: list[_Job], variant: Variant) -> None:
        try:
            results: Iterable[Transcript | SonantError] = self._varied(*variant).transcribe_each(
                job.audio for job in batch
            )
            for job, result in zip(batch, results, strict=True):
                if isinstance(result, SonantError):
                    job.result.set_exception(result)
                else:
                    job.result.set_result(result)
        except Exception as error:  # No caller may be left waiting.
            for job in batch:
                if not job.result.done():
                    job.result.set_exception(error)
