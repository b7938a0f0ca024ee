"""What `/metrics` reports to Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("sonant_requests", "Answers", ["route", "status"], registry=own)
        self.seconds = Histogram("sonant_request_seconds", "Time taken", ["route"], registry=own)
        self.audio = Counter("sonant_audio_seconds", "Audio heard", ["source"], registry=own)
        self.batches = Histogram(
            "sonant_batch_size", "Uploads heard together", buckets=(1, 2, 4, 8, 16), registry=own
        )
        self.uploads = Gauge("sonant_uploads", "Uploads that are not answered yet", registry=own)
        self.streams = Gauge("sonant_streams", "Live streams", registry=own)
        self.swaps = Counter("sonant_model_swaps", "Changes of the model", registry=own)
