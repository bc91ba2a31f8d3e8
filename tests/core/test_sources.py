import pytest

from facekit.core.sources import is_live, shown


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("rtsp://admin:hunter2@cam:554/live", "rtsp://***@cam:554/live"),
        ("RTSP://admin:hun@ter/#2: x@cam/live", "RTSP://***@cam/live"),
        ("rtsp:/admin:hunter2@cam/live", "rtsp:/***@cam/live"),
        ("http://hunter2@cam/", "http://***@cam/"),
        ("http://cam/video.cgi?loginuse=admin&loginpas=hun&ter2", "http://cam/video.cgi?***"),
        ("http://cam/video?pwd=hun@ter2", "http://***"),
        ("rtsp://a:hun?ter2@cam/live", "rtsp://***"),
        ("rtsp://a:b@cam/realmonitor?channel=2&subtype=0", "rtsp://***@cam/realmonitor?channel=2&subtype=0"),
        ("rtsp://cam/user=admin_password=hunter2_channel=1.sdp", "rtsp://cam/user=admin_password=***"),
        ("rtsp://cam/live", "rtsp://cam/live"),
        ("photos/me@work?.jpg", "photos/me@work?.jpg"),
        ("C:/photos/me@work.jpg", "C:/photos/me@work.jpg"),
    ],
)
def test_a_url_is_shown_without_its_credentials(url, name):
    assert shown(url) == name


def test_a_number_is_a_camera_unless_a_file_has_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "7").mkdir()
    assert all(map(is_live, (0, 7, "0", "/dev/video2", "RTSP://cam/a.jpg")))
    assert not any(map(is_live, ("7", "2024", "0.mp4", "concat:a.mp4|b.mp4", "file:///a.mp4")))
