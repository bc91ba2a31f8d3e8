"""The real command on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import httpx
import hypothesis
import pytest
import schemathesis
from hypothesis import strategies
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from facekit import Gallery


@pytest.fixture
def start(with_models, tmp_path):
    with ExitStack() as stack:

        def run(**variables):
            command = [sys.executable, "-m", "facekit", "serve", "door.db", "--port", "0", "--json"]
            process = subprocess.Popen(
                command, cwd=tmp_path, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            url = json.loads(process.stdout.readline() or pytest.fail(process.stderr.read().decode()))["url"]
            assert url.startswith("http://127.0.0.1:")
            return process, stack.enter_context(httpx.Client(base_url=url, timeout=120, trust_env=False))

        yield run


def test_an_acknowledged_enrolment_survives_kill_9(start, upload, portraits, pipeline, tmp_path):
    process, client = start(FACEKIT_ADMIN_TOKEN="a" * 16)
    name, (first, second, _) = next(iter(portraits.items()))
    request = {"files": upload(first), "data": {"name": name}}
    assert client.post("/enroll", **request).status_code == 401
    assert client.post("/enroll", **request, headers={"Authorization": f"Bearer {'a' * 16}"}).status_code == 200
    process.kill()
    with Gallery(tmp_path / "door.db", pipeline) as gallery:
        assert gallery.identify(second)[0][1].name == name
    assert first.read_bytes()[1000:1100] not in (tmp_path / "door.db").read_bytes()


def test_sigterm_finishes_the_request_in_hand_and_nothing_is_logged(start, upload, portrait, tmp_path):
    process, client = start()
    client.delete("/people/Somebody")
    client.post("/detect", content=portrait.read_bytes(), headers={"Content-Type": "multipart/form-data; boundary=x"})
    address = client.base_url.host, client.base_url.port
    request = client.build_request("POST", "/enroll", files=upload(portrait), data={"name": "Late"})
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    with socket.create_connection(address, 120) as connection:
        connection.sendall(f"POST /enroll HTTP/1.1\r\n{head}Expect: 100-continue\r\n\r\n".encode())
        assert connection.recv(1000).startswith(b"HTTP/1.1 100")
        process.send_signal(signal.SIGTERM)
        with pytest.raises(httpx.TransportError):
            for _ in range(600):
                client.get("/health")
                time.sleep(0.05)
        connection.sendall(request.read())
        assert connection.recv(1000).startswith(b"HTTP/1.1 200")
    out, err = process.communicate(timeout=120)
    assert (process.returncode, out) == (0, b"") and [line[:13] for line in err.splitlines()] == [b"The threshold"]
    assert [file.name for file in tmp_path.iterdir()] == ["door.db"]
    with Gallery(tmp_path / "door.db") as gallery:
        assert gallery.people() == {"Late": 1}


def test_requests_made_from_the_schema_get_no_5xx(serve, portrait, lfw):
    photos = [portrait.read_bytes(), next((lfw / "crops/Colin_Powell").iterdir()).read_bytes()]
    schema, statuses = schemathesis.openapi.from_dict(serve().get("/openapi.json").json()), {}
    client = serve()
    for operation in (result.ok() for result in schema.get_all_operations()):
        modes = schemathesis.GenerationMode if operation.body else [schemathesis.GenerationMode.POSITIVE]

        @hypothesis.settings(
            max_examples=int(os.environ.get("FACEKIT_EXAMPLES", 25)),
            derandomize=True,
            deadline=None,
            database=None,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(
            strategies.one_of([operation.as_strategy(mode) for mode in modes]),
            strategies.sampled_from([*photos, photos[0][:3000], None]),
        )
        def check(case, photo):
            request = case.as_transport_kwargs(base_url="http://127.0.0.1:8000")
            # Random bytes are never a photo, and would not get past the decoder.
            if photo and request.get("files"):
                request["files"] = [
                    (field, ("photo.jpg", photo) if field in ("photo", "a", "b") else value)
                    for field, value in request["files"]
                ]
            answer = client.request(**request)
            statuses.setdefault(case.operation.label, set()).add(answer.status_code)
            case.validate_response(
                answer, checks=[not_a_server_error, content_type_conformance, response_schema_conformance]
            )

        check()
    assert len(statuses) == 9
    assert all({200, 422} <= seen for label, seen in statuses.items() if label.startswith("POST")), statuses


def test_what_cannot_work_is_refused_at_the_start(facekit, with_models, uncalibrated, tmp_path, monkeypatch):
    facekit("serve", "--port", 0, "--allow-host", "door.example").refused("FACEKIT_TOKEN")
    facekit("serve", "--port", 0, "--max-queue", 0).refused("--max-queue")
    facekit("serve", "--port", 70000).refused("65535")
    facekit("serve", "door.db", "--port", 0, "--model", uncalibrated).refused("facekit calibrate")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        facekit("serve", "door.db", "--port", taken.getsockname()[1]).refused("in use")
    assert not list(tmp_path.iterdir())
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    facekit("serve", "--port", 0).refused("`serve` extra")
