"""What `/metrics` reports to Prometheus.

The model being served, and the threads on which uploads share its batches.
"""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from queue import Empty, SimpleQueue

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from sonant.audio.io import Audio
from sonant.recognition.recognizer import Recognizer
from sonant.recognition.transcript import Transcript
from sonant.utils.errors import SonantError


class ServerMetrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("sonant_requests", "Answers", ["route", "status"], registry=own)
        self.request_seconds = Histogram(
            "sonant_request_seconds", "Time taken", ["route"], registry=own
        )
        self.audio_seconds = Counter(
            "sonant_audio_seconds", "Audio heard", ["source"], registry=own
        )
        self.batch_size = Histogram(
            "sonant_batch_size", "Uploads heard together", buckets=(1, 2, 4, 8, 16), registry=own
        )
        self.uploads = Gauge("sonant_uploads", "Uploads that are not answered yet", registry=own)
        self.streams = Gauge("sonant_streams", "Live streams", registry=own)
        self.model_swaps = Counter("sonant_model_swaps", "Changes of the model", registry=own)


SearchVariant = tuple[tuple[str, ...], int]
"""Phrases to boost, and how many transcripts are wanted."""
_VARIANT_CACHE_SIZE = 8
CONCURRENT_BATCHES = 2
"""Of short recordings. One runs its model while the other holds Python's lock."""


@dataclass
class _QueuedUpload:
    audio: Audio | bytes
    variant: SearchVariant
    result: Future[Transcript] = field(default_factory=Future)


class BatchingEngine:
    def __init__(self, recognizer: Recognizer, metrics: ServerMetrics) -> None:
        self._metrics = metrics
        self._set_recognizer(recognizer)
        # Long recordings have a line of their own, so that they do not hold up short ones.
        self._queues = [
            (SimpleQueue[_QueuedUpload](), ThreadPoolExecutor(n)) for n in (CONCURRENT_BATCHES, 1)
        ]

    def swap_model(self, recognizer: Recognizer) -> None:
        """A batch or a stream that has begun keeps the model that it has."""
        self._set_recognizer(recognizer)
        self._metrics.model_swaps.inc()

    def _set_recognizer(self, recognizer: Recognizer) -> None:
        recognizer.warm_up()
        self._recognizer_for: Callable[..., Recognizer] = lru_cache(_VARIANT_CACHE_SIZE)(
            recognizer.with_options
        )
        self.recognizer = recognizer

    async def transcribe(self, audio: Audio | bytes, variant: SearchVariant) -> Transcript:
        """Nothing waits for a batch to fill: one is whatever came during the last."""
        jobs, thread = self._queues[isinstance(audio, bytes)]
        jobs.put(job := _QueuedUpload(audio, variant))
        thread.submit(self._drain, jobs)
        try:
            return await asyncio.wrap_future(job.result)
        except asyncio.CancelledError:
            job.audio = b""  # It no longer counts against the limits, so it must hold nothing.
            raise

    def _drain(self, jobs: SimpleQueue[_QueuedUpload]) -> None:
        batches: dict[SearchVariant, list[_QueuedUpload]] = {}
        with suppress(Empty):
            for _ in range(jobs.qsize()):
                job = jobs.get_nowait()
                if job.result.set_running_or_notify_cancel():  # Unless its caller has gone.
                    batches.setdefault(job.variant, []).append(job)
        for variant, batch in batches.items():
            self._metrics.batch_size.observe(len(batch))
            self._run_batch(batch, variant)

    def _run_batch(self, batch: list[_QueuedUpload], variant: SearchVariant) -> None:
        try:
            results: Iterable[Transcript | SonantError] = self._recognizer_for(
                *variant
            ).transcribe_each(job.audio for job in batch)
            for job, result in zip(batch, results, strict=True):
                if isinstance(result, SonantError):
                    job.result.set_exception(result)
                else:
                    job.result.set_result(result)
        except Exception as error:  # No caller may be left waiting.
            for job in batch:
                if not job.result.done():
                    job.result.set_exception(error)
