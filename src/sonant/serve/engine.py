"""The inference engine, which batches concurrent uploads, and the server's Prometheus metrics."""

import asyncio
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from queue import Empty, SimpleQueue

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from sonant.audio.io import Audio
from sonant.recognition.recognizer import Recognizer
from sonant.recognition.transcript import Transcript
from sonant.utils.errors import SonantError

CONCURRENT_BATCHES = 2
"""How many batches of short recordings run at once. One can compute while one holds the GIL."""
_VARIANT_CACHE_SIZE = 8

SearchVariant = tuple[tuple[str, ...], int, bool | None]
"""A request's hotwords, its n-best size, and whether it asks for punctuation. Only requests that
agree can share a batch."""


class ServerMetrics:
    """The metrics that `/metrics` reports to Prometheus."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter = partial(Counter, registry=self.registry)
        gauge = partial(Gauge, registry=self.registry)
        histogram = partial(Histogram, registry=self.registry)
        self.requests = counter("sonant_requests", "Requests answered", ["route", "status"])
        self.request_seconds = histogram("sonant_request_seconds", "Request latency", ["route"])
        self.audio_seconds = counter("sonant_audio_seconds", "Audio transcribed", ["source"])
        self.batch_size = histogram("sonant_batch_size", "Batch size", buckets=(1, 2, 4, 8, 16))
        self.uploads = gauge("sonant_uploads", "Uploads that are not answered yet")
        self.streams = gauge("sonant_streams", "Open live streams")
        self.model_swaps = counter("sonant_model_swaps", "Changes of the served model")


@dataclass
class _QueuedUpload:
    """A request that is waiting for a batch. A long recording is held as its undecoded bytes."""

    audio: Audio | bytes
    variant: SearchVariant
    result: Future[Transcript] = field(default_factory=Future)


class BatchingEngine:
    """Holds the model being served, and transcribes concurrent uploads in shared batches."""

    def __init__(self, recognizer: Recognizer, metrics: ServerMetrics) -> None:
        self._metrics = metrics
        self._set_recognizer(recognizer)
        # Long recordings have a queue of their own, so that they do not hold up short ones.
        self._queues = [
            (SimpleQueue[_QueuedUpload](), ThreadPoolExecutor(n)) for n in (CONCURRENT_BATCHES, 1)
        ]

    def swap_model(self, recognizer: Recognizer) -> None:
        """Serve another model. A batch or a stream that has begun keeps the old one."""
        self._set_recognizer(recognizer)
        self._metrics.model_swaps.inc()

    def _set_recognizer(self, recognizer: Recognizer) -> None:
        recognizer.warm_up()
        self._recognizer_for = lru_cache(_VARIANT_CACHE_SIZE)(recognizer.with_options)
        self.recognizer = recognizer

    async def transcribe(self, audio: Audio | bytes, variant: SearchVariant) -> Transcript:
        """Queue one recording, and return its transcript.

        Nothing waits for a batch to fill. A batch is whatever arrived while the previous one ran.
        """
        is_long = isinstance(audio, bytes)
        queue, executor = self._queues[is_long]
        upload = _QueuedUpload(audio, variant)
        queue.put(upload)
        executor.submit(self._drain, queue)
        try:
            return await asyncio.wrap_future(upload.result)
        except asyncio.CancelledError:
            upload.audio = b""  # It no longer counts against the limits, so free its memory.
            raise

    def _drain(self, queue: SimpleQueue[_QueuedUpload]) -> None:
        """Transcribe everything that is in `queue`, in one batch for each search variant."""
        batches: dict[SearchVariant, list[_QueuedUpload]] = {}
        with suppress(Empty):
            for _ in range(queue.qsize()):
                upload = queue.get_nowait()
                if upload.result.set_running_or_notify_cancel():  # False if its client has gone.
                    batches.setdefault(upload.variant, []).append(upload)
        for variant, batch in batches.items():
            self._metrics.batch_size.observe(len(batch))
            self._run_batch(batch, variant)

    def _run_batch(self, batch: list[_QueuedUpload], variant: SearchVariant) -> None:
        try:
            hotwords, nbest, punctuate = variant
            recognizer = self._recognizer_for(hotwords, nbest).with_punctuation(punctuate)
            results = recognizer.transcribe_each(upload.audio for upload in batch)
            for upload, result in zip(batch, results, strict=True):
                if isinstance(result, SonantError):
                    upload.result.set_exception(result)
                else:
                    upload.result.set_result(result)
        except Exception as error:  # No caller may be left waiting.
            for upload in batch:
                if not upload.result.done():
                    upload.result.set_exception(error)
