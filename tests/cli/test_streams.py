"""Live sources: an MJPEG server on loopback, and a stand-in for a camera."""

import base64
import json
import os
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler
from itertools import count, islice
from pathlib import Path

import cv2
import pytest

from facekit import Gallery
from facekit.inference.video import scan_video

PASSWORD = "hunter2"


class Camera(BaseHTTPRequestHandler):
    """Each connection shows the next of the server's `shots`: a JPEG, and the frames after which it hangs up."""

    def do_GET(self):
        if self.headers["Authorization"] != "Basic " + base64.b64encode(f"admin:{PASSWORD}".encode()).decode():
            return self.start(401, {"WWW-Authenticate": 'Basic realm="camera"'})
        if self.path == "/file":
            self.start(200, {"Content-Length": len(self.server.file)})
            return self.wfile.write(self.server.file[: self.server.cut_at])
        if not (shot := self.server.shots.pop(0)):
            return self.start(503, {})
        self.start(200, {"Content-Type": "multipart/x-mixed-replace; boundary=frame"})
        jpeg, frames = shot
        with suppress(OSError):
            for _ in islice(count(), frames):
                header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
                self.wfile.write(header.encode() + jpeg + b"\r\n")
                time.sleep(0.02)

    def start(self, status, headers):
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Camera) as server:
        server.daemon_threads, server.block_on_close = True, False
        server.url = f"http://admin:{PASSWORD}@127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def jpegs(portraits):
    return [photos[0].read_bytes() for photos in portraits.values()]


def test_a_stream_is_followed_through_a_disconnection(server, jpegs, pipeline, with_models, tmp_path):
    with Gallery(tmp_path / "people.db", pipeline) as gallery:
        gallery.enroll("Ann", jpegs[0])
        gallery.enroll("Bob", jpegs[1])
    server.shots = [(jpegs[0], 150), None, (jpegs[1], None)]
    arguments = [
        "identify",
        "people.db",
        f"{server.url}/live?token={PASSWORD}",
        "--events",
        "--json",
        "--draw",
        "drawn",
    ]
    # Even for a user who has asked both libraries for their logs.
    loud = os.environ | {"OPENCV_FFMPEG_LOGLEVEL": "56", "OPENCV_LOG_LEVEL": "DEBUG", "OPENCV_VIDEOIO_DEBUG": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", "facekit", *arguments], cwd=tmp_path, env=loud, **pipes) as process:
        (watchdog := threading.Timer(120, process.kill)).start()
        lines = []
        for line in process.stdout:
            lines.append(line)
            if '"Bob"' in line:
                process.send_signal(signal.SIGTERM)
        said = process.stderr.read()
        watchdog.cancel()
    events = [json.loads(line) for line in lines if line.startswith("{")]
    assert (process.returncode, [event["name"] for event in events]) == (130, ["Ann", "Bob"]), said
    assert events[1]["ongoing"] and events[0]["end"] < events[1]["start"]
    assert 0 < (datetime.now(UTC) - datetime.fromisoformat(events[0]["timestamp"])).total_seconds() < 120
    assert said.count("connection lost") == said.count("connected again") == 1
    (drawn,) = (tmp_path / "drawn").iterdir()
    assert PASSWORD not in f"{lines} {said} {drawn}" and cv2.VideoCapture(str(drawn)).get(cv2.CAP_PROP_FRAME_COUNT) > 25


def test_a_slow_reader_gets_the_newest_frame(server, jpegs, pipeline):
    server.shots = [(jpegs[0], None)]
    with closing(scan_video(f"{server.url}/live", pipeline, embed=False)) as scans:
        first = next(scans)
        time.sleep(0.6)
        second = next(scans)
    assert second.frame > first.frame + 3 and second.time > first.time + 0.3 and PASSWORD not in repr(second)


def test_a_file_on_a_server_is_read_whole_and_once(server, facekit, with_models, portrait):
    video = cv2.VideoWriter("a.mkv", cv2.VideoWriter.fourcc(*"MJPG"), 5, (250, 250))
    for _ in range(20):
        video.write(cv2.imread(str(portrait)))
    video.release()
    server.file, server.cut_at = Path("a.mkv").read_bytes(), None
    whole = facekit("detect", f"{server.url}/file", "--json")
    assert (whole.status, [row["frame"] for row in whole.lines]) == (0, list(range(20)))
    server.cut_at = len(server.file) // 2
    half = facekit("detect", f"{server.url}/file", "--json")
    assert half.status == 2 and f"{len(half.lines)} of about 20" in half.err and PASSWORD not in half.err


@pytest.mark.parametrize(
    "command",
    [
        "detect URL",
        "detect URL URL",
        "detect URL --threads URL",
        "detect a.jpg --unknown=URL",
        "detect a.jpg --detector URL",
        "identify URL a.jpg",
        "identify people.db URL --aligned",
        "embed URL --out faces.npz",
        "verify URL URL",
        "enroll people.db URL",
        "prepare URL crops",
        "URL",
    ],
)
def test_no_error_shows_the_password(facekit, with_models, command, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    Gallery("people.db").close()
    # Bound, and not listening: it refuses connections.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"rtsp://admin:{PASSWORD}@127.0.0.1:{closed.getsockname()[1]}/live"
        outcome = facekit(*command.replace("URL", url).split())
    assert outcome.status == 2 and "***" in outcome.err and PASSWORD not in outcome.out + outcome.err, outcome


def test_a_wrong_password_is_an_error_and_not_a_wait(server, pipeline):
    (scan,) = scan_video(server.url.replace(PASSWORD, "letmein"), pipeline, embed=False)
    assert "password" in scan.error and "letmein" not in repr(scan)


def test_a_camera_is_opened_by_its_index_and_again_after_unplugging(facekit, with_models, portrait, monkeypatch):
    opened, picture = [], cv2.imread(str(portrait))

    class Device:
        def __init__(self, index):
            self.index, self.left, self.released = index, 1000 if opened else 3, False
            opened.append(self)

        def isOpened(self):
            return self.index == 1

        def read(self):
            time.sleep(0.02)
            self.left -= 1
            return self.left >= 0, picture

        def get(self, _):
            return 0

        def release(self):
            self.released = True

    monkeypatch.setattr(cv2, "VideoCapture", Device)
    outcome = facekit("detect", "1", "--seconds", "1.5", "--json")
    assert outcome.status == 0 and [(device.index, device.released) for device in opened] == [(1, True)] * 2
    assert outcome.lines[-1]["frame"] > 3 and all(len(row["faces"]) == 1 and row["timestamp"] for row in outcome.lines)
    facekit("detect", "2").refused("2: no such file, and no such camera")
