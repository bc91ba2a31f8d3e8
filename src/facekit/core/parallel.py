import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Once(Generic[Item, Result]):
    """Values by key, each made once however many threads ask."""

    def __init__(self, make: Callable[[Item], Result]) -> None:
        self._make = make
        self._values: dict[Item, Result] = {}
        # Making one value may ask for another.
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[object, ...]:
        # Loaded models do not travel between processes; the other side makes its own.
        return Once, (self._make,)

    def __getitem__(self, key: Item) -> Result:
        if key not in self._values:
            with self._lock:
                if key not in self._values:
                    self._values[key] = self._make(key)
        return self._values[key]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ordered_map(
    work: Callable[[Item], Result], items: Iterable[Item], workers: int, ahead: int = 16
) -> Iterator[Result]:
    """Like `Executor.map`, which would take in every item at once."""
    pool = ThreadPoolExecutor(workers)
    waiting: deque[Future[Result]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > ahead * workers:
                # Waking once for several results leaves the cores to the workers.
                wait([waiting[len(waiting) // 2]])
                while len(waiting) > ahead * workers // 2:
                    yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def progress(items: Iterable[Item], label: str, total: int | None = None) -> Iterable[Item]:
    """A bar on a terminal, once the work has lasted long enough to need one."""
    if not sys.stderr.isatty():
        return items
    from tqdm import tqdm

    return tqdm(items, desc=label, total=total, delay=0.5, leave=False)
