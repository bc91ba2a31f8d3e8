"""Telling cameras and streams from files, and naming them without their passwords."""

import os
import re

# A file, a folder, a stream's URL or a camera's index.
Source = str | os.PathLike[str] | int

_STREAM = re.compile(r"(rtsps?|rtmps?|https?|rtp|srt|tcp|udp)://", re.IGNORECASE)
_SECRETS = (
    # Up to the last @, since people paste passwords that hold @, / or # unescaped.
    re.compile(r"(?<=:/)/?(.+)@", re.DOTALL),
    # Cameras also take passwords in the query, or in the path, under many names.
    re.compile(r"\?(?:(?:channel|subtype|stream|camera|action)=\w+(?:&|$))*(.*)", re.DOTALL),
    re.compile(r"(?:pass\w*|pwd|token|key|secret|auth)=(.*)", re.DOTALL | re.IGNORECASE),
)


def is_stream(source: Source) -> bool:
    return isinstance(source, str) and _STREAM.match(source) is not None


def camera_index(source: Source) -> int | None:
    """For 0, "0" or "/dev/video0". A file or folder named "0" is not a camera."""
    if isinstance(source, int):
        return source
    name = os.fspath(source)
    if re.fullmatch(r"[0-9]{1,2}", name) and not os.path.lexists(name):
        return int(name)
    device = name.startswith("/dev/") and re.fullmatch(r"/dev/video([0-9]{1,2})", os.path.realpath(name))
    return int(device[1]) if device else None


def is_live(source: Source) -> bool:
    return is_stream(source) or camera_index(source) is not None


def shown(source: Source) -> str:
    """The name to print. In a URL, *** stands for whatever may be a credential."""
    name = str(source)
    # A URL that went through `Path` has one slash left.
    if not re.search(r"\w\w:/", name):
        return name
    letters = list(name)
    for found in filter(None, (secret.search(name) for secret in _SECRETS)):
        letters[found.start(1) : found.end(1)] = "\0" * len(found[1])
    return re.sub("\0+", "***", "".join(letters))
