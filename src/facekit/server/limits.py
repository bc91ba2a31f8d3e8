from dataclasses import dataclass

from facekit.core.errors import check_at_least


@dataclass(frozen=True)
class Limits:
    """Together these bound the server's memory."""

    body_megabytes: float = 20
    megapixels: float = 64
    # Requests that are being uploaded, waiting or running.
    queue: int = 64
    # A stalled upload would otherwise keep its place in the queue for ever.
    upload_seconds: float = 30
    photos_per_enrolment: int = 32

    def __post_init__(self) -> None:
        check_at_least("--max-megabytes", self.body_megabytes, 0.01)
        check_at_least("--max-megapixels", self.megapixels, 0.01)
        check_at_least("--max-queue", self.queue, 1)
