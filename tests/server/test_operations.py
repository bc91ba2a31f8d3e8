import io
import sqlite3
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image

from facekit.server import messages
from facekit.server.searches import Answer, SharedSearches


def test_the_answers_are_those_of_the_commands(client, upload, portraits, facekit, with_models):
    (name, (first, second, _)), (_, (stranger, *_)), *_ = portraits.items()

    def check(path, files, printed, schema, **form):
        answer = client.post(path, files=files, data=form)
        assert answer.status_code == 200, answer.text
        answer = answer.json()[0] if path == "/enroll" else answer.json()
        schema.model_validate(answer)
        assert close(answer, printed | ({"path": files[0][1][0]} if "path" in printed else {}))
        return answer

    check("/detect", upload(first), facekit("detect", first, "--json").json, messages.Detected)
    for other, same in ((second, True), (stranger, False)):
        printed = facekit("verify", first, other, "--json").json
        assert check("/verify", upload(first, "a") + upload(other, "b"), printed, messages.Verified)["same"] == same
    printed = facekit("enroll", "other.db", first, "--name", name, "--json").json
    check("/enroll", upload(first), printed, messages.Enrolled, name=name)
    for photo, expected in ((second, name), (stranger, None)):
        printed = facekit("identify", "people.db", photo, "--json").json
        assert check("/identify", upload(photo), printed, messages.Identified)["faces"][0]["name"] == expected
    assert client.get("/people").json() == facekit("gallery", "list", "people.db", "--json").json == {name: 1}
    facekit("embed", first, "--out", "first.npz")
    (face,) = messages.Embedded.model_validate(client.post("/embed", files=upload(first)).json()).faces
    assert np.load("first.npz")["embeddings"][0] @ face.embedding > 0.9999


def close(a, b):
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(close(a[key], b[key]) for key in a)
    if isinstance(a, list):
        return len(a) == len(b) and all(map(close, a, b))
    return a == (pytest.approx(b, rel=2e-3, abs=2e-3) if isinstance(b, float) else b)


def test_aligned_crops_are_taken_and_other_photos_are_not(client, upload, lfw):
    a, b = sorted((lfw / "crops/Colin_Powell").iterdir())[:2]
    form = {"aligned": "true"}
    assert client.post("/enroll", files=upload(a), data=form | {"name": "A"}).json()[0]["box"] is None
    (face,) = client.post("/identify", files=upload(b), data=form).json()["faces"]
    assert (face["name"], face["box"]) == ("A", [0, 0, 112, 112])
    answer = client.post("/embed", files={"photo": ("wide.png", png(200, 100))}, data=form)
    assert answer.status_code == 422 and "wide.png" in answer.text and "not an aligned crop" in answer.text


def png(width, height):
    Image.new("RGB", (width, height), "grey").save(content := io.BytesIO(), "png")
    return content.getvalue()


@pytest.mark.parametrize("name", ["José / 李", "<script>", "50% & ?#", "'; DROP TABLE faces"])
def test_a_person_is_enrolled_replaced_and_erased(client, upload, portraits, name):
    first, second, third = next(iter(portraits.values()))
    assert len(client.post("/enroll", files=upload(first) + upload(second), data={"name": name}).json()) == 2
    # One unusable photo changes nothing, least of all when replacing.
    files = [*upload(third), ("photo", ("wall.png", png(99, 99)))]
    refused = client.post("/enroll", files=files, data={"name": name, "replace": "true"})
    assert (refused.status_code, refused.json()["detail"]) == (422, "wall.png: no face found")
    assert client.get("/people").json() == {name: 2}
    client.post("/enroll", files=upload(third), data={"name": name, "replace": "true"})
    assert client.get("/people").json() == {name: 1}
    assert client.delete(f"/people/{quote(name, safe='')}").json() == {"removed": name}
    assert client.delete(f"/people/{quote(name, safe='')}").status_code == 404
    assert client.post("/identify", files=upload(third)).json()["faces"][0]["name"] is None


@pytest.mark.parametrize("path", ["/detect", "/embed", "/identify"])
def test_a_bad_photo_is_refused_by_name(client, portrait, path):
    for content, reason in ((b"", "not an image"), (b"text", "not an image"), (png(300, 300)[:-200], "damaged")):
        answer = client.post(path, files={"photo": ("bad.jpg", content)})
        assert answer.status_code == 422 and answer.json()["detail"].startswith(f"bad.jpg: {reason}")
    assert client.post(path, files={"photo": ("wall.png", png(1, 1))}).json() == {"path": "wall.png", "faces": []}


def test_a_path_is_never_opened(client, portrait):
    for request in (
        {"data": {"photo": str(portrait)}},
        {"files": {"photo": (None, str(portrait))}},
        {"files": {"photo": (str(portrait), str(portrait).encode())}},
        {"json": {"photo": str(portrait)}},
    ):
        assert client.post("/detect", **request).status_code == 422
    assert "curl -F photo=@" in client.post("/detect", data={"photo": str(portrait)}).text


def test_no_part_of_a_request_is_ignored(client, upload, portrait):
    pair = upload(portrait, "a") + upload(portrait, "b")
    assert client.post("/verify", files=pair, data={"threshold": "0.9"}).json()["threshold"] == 0.9
    # The page's form sends an empty field.
    assert 0 < client.post("/verify", files=pair, data={"threshold": ""}).json()["threshold"] < 0.9
    assert "treshold" in client.post("/verify", files=pair, data={"treshold": "0.9"}).json()["detail"]
    assert client.post("/verify", files=pair, data={"threshold": "nan"}).status_code == 422
    assert client.post("/verify?threshold=0.9", files=pair).status_code == 400
    assert client.post("/identify", files=upload(portrait) * 2).status_code == 400


def test_a_large_upload_never_touches_the_disk(client, portrait, monkeypatch):
    monkeypatch.setattr(tempfile.SpooledTemporaryFile, "rollover", lambda _: pytest.fail("spooled to disk"))
    answer = client.post("/detect", files={"photo": ("large.jpg", portrait.read_bytes() + bytes(3_000_000))})
    assert len(answer.json()["faces"]) == 1


def test_without_a_gallery_it_says_so(serve, upload, portrait):
    client = serve(gallery=False)
    answer = client.post("/identify", files=upload(portrait))
    assert answer.status_code == 404 and "facekit serve GALLERY" in answer.text
    assert set(client.get("/openapi.json").json()["paths"]) == {"/detect", "/embed", "/verify", "/health", "/metrics"}


def test_a_broken_gallery_is_not_blamed_on_the_photo(client, upload, portrait, tmp_path):
    with sqlite3.connect(tmp_path / "people.db") as database:
        database.execute("DROP TABLE model")
    for path, form in (("/enroll", {"name": "A"}), ("/identify", {})):
        answer = client.post(path, files=upload(portrait), data=form)
        assert answer.status_code == 500 and str(tmp_path) not in answer.text


def test_clients_at_once_each_get_their_own_answer(client, upload, portraits):
    for name, photos in portraits.items():
        client.post("/enroll", files=upload(photos[0]), data={"name": name})

    def identify(name):
        return client.post("/identify", files=upload(portraits[name][0])).json()["faces"][0]["name"]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(identify, list(portraits) * 6)) == list(portraits) * 6


def test_faces_that_wait_share_one_search():
    class SlowGallery:
        def match(self, faces, embeddings):
            searched.append(faces)
            started.set()
            assert release.wait(20)
            return embeddings[:, 0].tolist()

    searched, started, release = [], threading.Event(), threading.Event()
    searches, answers = SharedSearches(SlowGallery()), [Answer() for _ in range(4)]
    first = threading.Thread(target=searches.submit, args=(["a"], np.array([[1]]), answers[0]))
    first.start()
    assert started.wait(20)
    searches.submit(["b", "c"], np.array([[2], [3]]), answers[1])
    searches.submit([], np.zeros((0, 1)), answers[2])
    searches.submit(["d"], np.array([[4]]), answers[3])
    release.set()
    assert [answer.result(20) for answer in answers] == [[("a", 1)], [("b", 2), ("c", 3)], [], [("d", 4)]]
    assert searched == [["a"], ["b", "c", "d"]]


def test_metrics_count_requests_and_name_nobody(client, upload, portrait):
    client.post("/enroll", files=upload(portrait), data={"name": "Secret"})
    client.post("/identify", files=upload(portrait))
    client.delete("/people/Secret")
    client.get("/Secret")
    text = client.get("/metrics").text
    assert "Secret" not in text and portrait.stem not in text
    for line in (
        'facekit_requests_total{operation="identify",status="200"} 1.0',
        'facekit_requests_total{operation="none",status="404"} 1.0',
        'facekit_request_seconds_count{operation="remove"} 1.0',
        'facekit_identified_faces_total{outcome="known"} 1.0',
        "facekit_queue 0.0",
    ):
        assert line in text


def test_its_page_loads_nothing_from_elsewhere(client):
    page = client.get("/")
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert "//" not in page.text and "<script" not in page.text
    assert page.text.count('type="file"') == 6
    assert client.get("/docs").status_code == client.get("/redoc").status_code == 404
