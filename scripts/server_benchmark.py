"""`facekit serve` on loopback: its rate beside `Pipeline.scan` and a FastAPI wrapper around insightface; its memory.

The clients run on the same cores as the server. Tools take turns, and each figure is the median of the rounds.
For `--peers`, install `insightface` and give an SCRFD detector, which both tools can read.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np

from facekit import Gallery, Pipeline
from facekit.core.cache import cpu_name
from facekit.core.calibration import Calibration
from facekit.core.folders import find_files
from facekit.core.parallel import usable_cores

CLIENTS, PHOTOS = 8, 400


def set_up(options, work):
    """The same two files for both tools, and a gallery of random vectors: neither changes the time."""
    (work / "models").mkdir()
    shutil.copy(options.detector, work / "models/detector.onnx")
    model = Pipeline(options.model).embedder.model
    calibration = model.card.calibration or Calibration(1e-3, {"0.01": 0.3, "0.001": 0.4}, 0, 0)
    model.with_card(calibration=calibration).save(work / "models/recogniser.onnx")
    pipeline = Pipeline(work / "models/recogniser.onnx", work / "models/detector.onnx", quick=options.quick)
    rows = np.random.default_rng(0).standard_normal((options.gallery, pipeline.embedder.dimension), np.float32)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    with Gallery(work / "people.db", pipeline) as gallery:
        gallery.add_embeddings(map(str, range(len(rows))), rows)
    if options.peers:
        np.save(work / "people.npy", rows)
    return pipeline


@contextlib.contextmanager
def running(*command):
    with subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield httpx.URL(json.loads(next(line for line in process.stdout if line.startswith('{"url"')))["url"])
        finally:
            process.terminate()


def identify_all(url, photos):
    """Photos a second. The requests are encoded beforehand, so that the clients leave the cores to the server."""

    def encode(photo):
        request = httpx.Request("POST", url.join("/identify"), files={"photo": Path(photo).read_bytes()})
        head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
        return f"POST /identify HTTP/1.1\r\n{head}\r\n".encode() + request.read()

    encoded = {photo: encode(photo) for photo in set(photos)}
    requests = map(encoded.get, photos)

    async def client():
        reader, writer = await asyncio.open_connection(url.host, url.port)
        for request in requests:
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
            assert head.startswith(b"HTTP/1.1 200") and b'"similarity"' in body, head + body
        writer.close()

    async def clients():
        start = time.perf_counter()
        await asyncio.wait_for(asyncio.gather(*(client() for _ in range(CLIENTS))), 600)
        return len(photos) / (time.perf_counter() - start)

    return asyncio.run(clients())


def scan_all(pipeline, photos):
    start = time.perf_counter()
    assert all(scan.faces for scan in pipeline.scan(photos))
    return len(photos) / (time.perf_counter() - start)


def rates(tools, photos, options):
    # One trial tells how many photos fill a round.
    counts = {name: (tool(photos[:16]), round(tool(photos[:32]) * options.seconds))[1] for name, tool in tools.items()}
    found = {name: [] for name in tools}
    for _, name in itertools.product(range(options.rounds), tools):
        found[name].append(tools[name](list(itertools.islice(itertools.cycle(photos), counts[name]))))
    served = statistics.median(found["facekit serve"])
    print("| Tool | Photos a second | Range | `facekit serve` over it |\n|---|---|---|---|")
    for name, values in found.items():
        median = statistics.median(values)
        print(f"| {name} | {median:.1f} | {min(values):.1f} to {max(values):.1f} | {served / median:.2f} |")


def memory(url, photos, requests):
    for step in range(1, 11):
        identify_all(url, list(itertools.islice(itertools.cycle(photos), requests // 10)))
        metrics = httpx.get(url.join("/metrics"), trust_env=False).text
        resident = float(re.search(r"^process_resident_memory_bytes (.*)", metrics, re.MULTILINE)[1])
        print(f"{step * requests // 10:>7,} requests: {resident / 1e6:.1f} MB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", help="a folder of photos that each have a face")
    parser.add_argument("--model", required=True)
    parser.add_argument("--detector", required=True)
    parser.add_argument("--quick", action="store_true", help="as in `facekit serve`")
    parser.add_argument("--gallery", type=int, default=1000, help="the number of enrolled faces")
    parser.add_argument("--peers", nargs="*", default=[], choices=["plain", "pooled", "pooled-small"])
    parser.add_argument("--seconds", type=float, default=2, help="the length of a round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", type=int, metavar="REQUESTS", help="follow the server's memory instead")
    options = parser.parse_args()
    photos = find_files([options.photos])[:PHOTOS]
    with contextlib.ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pipeline = set_up(options, work)
        models = ["--model", work / "models/recogniser.onnx", "--detector", work / "models/detector.onnx"]
        models += ["--quick"] * options.quick
        url = stack.enter_context(running("-m", "facekit", "serve", work / "people.db", "--port", 0, "--json", *models))
        print(f"{cpu_name()}, {usable_cores()} threads, {CLIENTS} clients, {options.gallery:,} enrolled faces\n")
        if options.memory:
            memory(url, photos, options.memory)
        else:
            tools = {"Pipeline.scan": lambda x: scan_all(pipeline, x), "facekit serve": lambda x: identify_all(url, x)}
            for way in options.peers:
                peer = stack.enter_context(running(Path(__file__).with_name("server_peer.py"), work, way))
                tools[f"insightface, {way}"] = lambda x, peer=peer: identify_all(peer, x)
            rates(tools, photos, options)
