import base64
import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from facekit.zoo.catalogue import built_in


class Hub(BaseHTTPRequestHandler):
    """The few routes of Hugging Face that its client uses to download and to commit."""

    def log_message(self, *_):
        self.server.requests.append(f"{self.command} {self.path}")

    def answer(self, status, body=b"", headers=None, length=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": length or len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        server, path = self.server, self.path.split("?")[0].strip("/")
        if path.startswith("xet/"):
            return self.xet(path.removeprefix("xet/"))
        if path.startswith("api/models/"):
            repo = path.removeprefix("api/models/")
            return self.answer(200, {"id": repo, "private": server.private[repo]})
        if path in server.pages:
            server.credentials.append(self.headers.get("Authorization"))
            return self.answer(200, server.pages[path])
        repo, _, rest = path.partition("/resolve/")
        revision, _, name = rest.partition("/")
        if (content := server.files.get((repo, name))) is None:
            return self.answer(404, headers={"X-Error-Code": "EntryNotFound"})
        commit = revision if len(revision) == 40 else hashlib.sha1(content).hexdigest()
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        if server.xet_hashes:
            headers |= {"X-Xet-Hash": server.xet_hashes[repo, name], "X-Xet-Refresh-Route": f"{server.url}/xet/token"}
        if server.fault == "html":
            return self.answer(200, b"<html>Sign in to the Wi-Fi</html>")
        if server.fault == "half" and self.command == "GET":
            return self.answer(200, content[: len(content) // 2], headers)
        if server.fault == "flipped":
            content = content[:999] + bytes([content[999] ^ 1]) + content[1000:]
        self.answer(200, content, headers)

    do_HEAD = do_GET

    def xet(self, path):
        """The hub's storage, in which each file here is one block of uncompressed chunks."""
        server, digest = self.server, path.rpartition("/")[2]
        if path == "token":
            access = {"Cas-Url": f"{server.url}/xet", "Access-Token": "test", "Token-Expiration": 2**32}
            return self.answer(200, {}, {f"X-Xet-{name}": value for name, value in access.items()})
        if not path.startswith(("v1/reconstructions/", "blocks/")):
            return self.answer(404)
        content = next(server.files[file] for file, its_hash in server.xet_hashes.items() if its_hash == digest)
        chunks = [content[start : start + 65536] for start in range(0, len(content), 65536)]
        block = b"".join(2 * (b"\0" + len(chunk).to_bytes(3, "little")) + chunk for chunk in chunks)
        if path.startswith("blocks/"):
            return self.answer(200, block)
        part = {"hash": digest, "range": {"start": 0, "end": len(chunks)}}
        place = part | {"url": f"{server.url}/xet/blocks/{digest}", "url_range": {"start": 0, "end": len(block) - 1}}
        terms = [part | {"unpacked_length": len(content)}]
        self.answer(200, {"offset_into_first_range": 0, "terms": terms, "fetch_info": {digest: [place]}})

    def do_POST(self):
        body, path = self.rfile.read(int(self.headers["Content-Length"])), self.path.split("?")[0]
        if path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked['organization']}/{asked['name']}"
            self.server.private.setdefault(repo, asked.get("private") or asked.get("visibility") == "private")
            return self.answer(200, {"url": f"{self.server.url}/{repo}"})
        if "/preupload/" in path:
            files = [x | {"uploadMode": "regular", "shouldIgnore": False} for x in json.loads(body)["files"]]
            return self.answer(200, {"files": files})
        if "/commit/" in path:
            repo = path.removeprefix("/api/models/").partition("/commit/")[0]
            for file in (line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"):
                self.server.files[repo, file["path"]] = base64.b64decode(file["content"])
            return self.answer(200, {"commitUrl": f"{self.server.url}/{repo}/commit/{'a' * 40}", "commitOid": "a" * 40})
        self.answer(200, {"errors": [], "warnings": []})


@pytest.fixture
def hub(shared):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    yunet = built_in()["yunet"]
    server.files = {(yunet.repo, yunet.file): (shared / "data/models" / yunet.file).read_bytes()}
    server.pages, server.private, server.requests, server.credentials, server.fault = {}, {}, [], [], None
    server.xet_hashes = {}
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def user(hub, tmp_path, outcome):
    """The installed command with empty caches: in CI, that of the base install. The client reads settings once."""
    base = os.environ.get("FACEKIT_BASE_VENV")
    command = shutil.which("facekit", path=Path(base, "bin") if base else os.path.dirname(sys.executable))
    clean = {key: x for key, x in os.environ.items() if not key.startswith("HF_") and "proxy" not in key.lower()}
    clean |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "FACEKIT_CACHE": str(tmp_path / "cache")}

    def run(*arguments, **variables):
        environment = clean | {"HF_TOKEN": "hf_test"} | {key: str(value) for key, value in variables.items()}
        done = subprocess.run([command, *map(str, arguments)], cwd=tmp_path, env=environment, capture_output=True)
        return outcome(done.returncode, done.stdout.decode(), done.stderr.decode())

    return run
