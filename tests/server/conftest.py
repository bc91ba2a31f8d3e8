from contextlib import ExitStack

import pytest
from fastapi.testclient import TestClient

from facekit import Gallery
from facekit.server.access import Access
from facekit.server.app import create_app
from facekit.server.limits import Limits


@pytest.fixture
def serve(pipeline, tmp_path):
    """Makes a client of an application in this process."""
    with ExitStack() as stack:

        def make(access=None, limits=None, gallery=True):
            people = stack.enter_context(Gallery(tmp_path / "people.db", pipeline.workers)) if gallery else None
            app = create_app(pipeline.workers, people, access or Access(), limits or Limits())
            return stack.enter_context(TestClient(app, base_url="http://127.0.0.1:8000"))

        yield make


@pytest.fixture
def client(serve):
    return serve()


@pytest.fixture(scope="session")
def upload():
    return lambda path, field="photo": [(field, (path.name, path.read_bytes()))]
