"""What Prometheus reads. No label holds a name, or anything else that a client chose."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("facekit_requests", "Answered requests", ["operation", "status"], registry=registry)
        self.seconds = Histogram(
            "facekit_request_seconds", "From a request's headers to its answer", ["operation"], registry=registry
        )
        self.queue = Gauge("facekit_queue", "Requests being uploaded, waiting or running", registry=registry)
        self.faces = Counter("facekit_identified_faces", "Faces seen by identify", ["outcome"], registry=registry)
