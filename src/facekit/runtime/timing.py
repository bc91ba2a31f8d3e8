"""Timing rivals on a machine that may be busy with other work."""

import hashlib
import operator
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from facekit.core.parallel import usable_cores

Job = Callable[[], object]
Clock = Callable[[], float]
# A thread that gets less than this share of a core is competing for it.
FREE_SHARE = 0.85
PROBE_SECONDS = 0.03
# After a short heat, only jobs within this factor of the best are timed properly.
CONTENDER = 1.4
# Smaller gains are within the noise, so the earlier and plainer job keeps its place.
MIN_GAIN = 1.02


def median_milliseconds(
    jobs: Sequence[Job], seconds: float, rounds: int = 5, clock: Clock = time.perf_counter
) -> list[float]:
    """Each job's time when the machine is at its best. They take turns, for about `seconds` each.

    A machine's pace drifts, so jobs are compared within each round. The best round only sets the level of them all.
    """
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(rounds):
        for job, medians in zip(jobs, times, strict=True):
            job()
            end, samples = time.perf_counter() + seconds / rounds, list[float]()
            while time.perf_counter() < end or not samples:
                start = clock()
                # Windows counts CPU time in steps longer than a run.
                calls = 0
                while not calls or clock() == start:
                    job()
                    calls += 1
                samples.append((clock() - start) / calls)
            medians.append(statistics.median(samples))
    paces = [statistics.geometric_mean(one_round) for one_round in zip(*times, strict=True)]
    return [1000 * min(paces) * statistics.median(map(operator.truediv, medians, paces)) for medians in times]


def fastest(jobs: Sequence[Job], seconds: float, clock: Clock = time.perf_counter) -> int:
    """The index of the fastest job. Those that are close get about `seconds` each."""
    if len(jobs) == 1:
        return 0
    heat = median_milliseconds(jobs, seconds / 8, 2, clock)
    close = [index for index, taken in enumerate(heat) if taken <= CONTENDER * min(heat)]
    if len(close) == 1:
        return close[0]
    final = median_milliseconds([jobs[index] for index in close], seconds, 5, clock)
    return next(index for index, taken in zip(close, final, strict=True) if taken <= MIN_GAIN * min(final))


def cores_are_free(threads: int) -> bool:
    """Whether this many threads would each get a core to themselves just now."""
    block = bytes(1 << 20)

    def share(_: int) -> float:
        start, used = time.perf_counter(), time.thread_time()
        while time.perf_counter() - start < PROBE_SECONDS:
            hashlib.sha256(block)  # It releases the interpreter's lock.
        return (time.thread_time() - used) / (time.perf_counter() - start)

    count = min(threads, usable_cores())
    with ThreadPoolExecutor(count) as pool:
        return statistics.mean(pool.map(share, range(count))) >= FREE_SHARE
