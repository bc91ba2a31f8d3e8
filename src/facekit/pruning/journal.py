from typing import Any, Protocol


class Journal(Protocol):
    """Where a pruning run keeps its progress: tensors and plain values."""

    def read(self) -> dict[str, Any] | None:
        """What was last written, by this run or by one that was killed."""

    def write(self, state: dict[str, Any]) -> None: ...
