import asyncio
import io

import httpx
import pytest
from PIL import Image

from facekit import FacekitError
from facekit.server.access import Access
from facekit.server.limits import Limits

TOKEN, ADMIN = "t" * 16, "a" * 16


def bearer(token):
    return {"Authorization": f"Bearer {token}"} if token else {}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"host": "0.0.0.0"}, "needs FACEKIT_TOKEN"),
        ({"host": "::"}, "needs FACEKIT_TOKEN"),
        ({"host": ""}, "needs FACEKIT_TOKEN"),
        ({"host": "192.0.2.1", "admin_token": ADMIN}, "needs FACEKIT_TOKEN"),
        ({"names": ("door.example",)}, "needs FACEKIT_TOKEN"),
        ({"token": ""}, "at least 16"),
        ({"admin_token": "short"}, "at least 16"),
        ({"token": TOKEN, "admin_token": TOKEN}, "the same"),
        ({"token": TOKEN, "names": ("https://door.example",)}, "not a host name"),
    ],
)
def test_unsafe_settings_are_refused(settings, reason):
    with pytest.raises(FacekitError, match=reason):
        Access(**settings)


@pytest.mark.parametrize(
    ("access", "reading", "changing"),
    [
        (Access(), [200, 200, 200, 200], [404, 404, 404, 404]),
        (Access(token=TOKEN), [401, 401, 200, 401], [401, 401, 404, 401]),
        (Access(admin_token=ADMIN), [200, 200, 200, 200], [401, 401, 401, 404]),
        (Access(token=TOKEN, admin_token=ADMIN), [401, 401, 200, 200], [401, 401, 403, 404]),
    ],
)
def test_each_token_opens_only_its_own(serve, access, reading, changing):
    client, tokens = serve(access), (None, "x" * 16, TOKEN, ADMIN)

    def statuses(method, path):
        return [client.request(method, path, headers=bearer(token)).status_code for token in tokens]

    assert statuses("GET", "/people") == statuses("GET", "/metrics") == reading
    assert statuses("DELETE", "/people/nobody") == changing
    # Past the gate, a request with no form is a 422.
    for path in ("/detect", "/embed", "/verify", "/identify"):
        assert statuses("POST", path) == [422 if status == 200 else status for status in reading]
    assert statuses("POST", "/enroll") == [422 if status == 404 else status for status in changing]
    assert statuses("GET", "/health") == [200] * 4


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Origin": "http://127.0.0.1:8000", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "other.example:8000", "Origin": "http://other.example:8000"}, 421),
        ({"Host": "localhost.other.example"}, 421),
        ({"Host": "192.0.2.1"}, 421),
        ({"Host": "[::1"}, 421),
        ({"Host": ""}, 421),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:3000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
    ],
)
def test_other_pages_and_host_names_are_refused(client, headers, status):
    answer = client.get("/people", headers=headers)
    assert answer.status_code == status and "access-control-allow-origin" not in answer.headers


def test_beyond_loopback_it_answers_to_addresses_and_to_its_own_names(serve):
    client = serve(Access("0.0.0.0", ("Door.example",), TOKEN))
    hosts = ("192.0.2.1:8000", "door.example", "other.example")
    assert [client.get("/health", headers={"Host": host}).status_code for host in hosts] == [200, 200, 421]


def test_too_many_pixels_are_refused_before_decoding(serve):
    client = serve(limits=Limits(megapixels=1))
    for kind in ("png", "jpeg"):
        Image.new("RGB", (1001, 1000)).save(content := io.BytesIO(), kind)
        # Cut short, so that decoding it would give another error.
        answer = client.post("/detect", files={"photo": ("large", content.getvalue()[:-99])})
        assert answer.status_code == 413 and "1,000,000 pixels" in answer.text


def test_bodies_and_the_queue_are_limited(serve):
    app = serve(limits=Limits(body_megabytes=0.1, queue=2, upload_seconds=0.3)).app
    sent = []

    async def body(chunks, stall=False):
        yield b'--x\r\nContent-Disposition: form-data; name="photo"; filename="a.jpg"\r\n\r\n'
        for _ in range(chunks):
            sent.append(40_000)
            yield bytes(40_000)
        if stall:
            await asyncio.sleep(20)

    async def run():
        headers = {"Content-Type": "multipart/form-data; boundary=x"}
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as client:
            declared = await client.post("/detect", content=body(9), headers=headers | {"Content-Length": "360000"})
            assert (declared.status_code, sent) == (413, []) and "0.1 MB" in declared.text
            chunked = await client.post("/detect", content=body(9), headers=headers)
            assert (chunked.status_code, len(sent)) == (413, 3)
            stalled = [client.post("/detect", content=body(0, stall=True), headers=headers) for _ in range(2)]
            *slow, full, health = await asyncio.gather(*stalled, client.get("/people"), client.get("/health"))
            assert [answer.status_code for answer in (*slow, full, health)] == [408, 408, 503, 200]
            assert full.headers["retry-after"] == "1"
            assert (await client.get("/people")).status_code == 200

    asyncio.run(run())
