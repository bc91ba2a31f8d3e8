"""Every request that facekit makes itself. The hub's client brings the cache, proxy, mirror and offline settings."""

import hashlib
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled

from facekit.core.cache import cached
from facekit.core.card import MAX_MODEL_BYTES
from facekit.core.errors import FacekitError, first_line
from facekit.core.files import read_bytes

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 15


@contextmanager
def _failing_as(what: str) -> Iterator[None]:
    try:
        yield
    except FacekitError:
        raise
    except OfflineModeIsEnabled as error:
        raise FacekitError(f"{what}: HF_HUB_OFFLINE is set") from error
    except HfHubHTTPError as error:
        status = error.response.status_code
        advice = "; check the name, and `hf auth login` if it is private" if status in (401, 403, 404) else ""
        raise FacekitError(f"{what}: the server answered {status}{advice}") from error
    except Exception as error:  # The client and its HTTP library each raise their own.
        raise FacekitError(f"{what}: {first_line(error).rstrip('.')}") from error


def url_of(repo: str, file: str, revision: str | None) -> str:
    return huggingface_hub.hf_hub_url(repo, file, revision=revision)


def read_file(repo: str, file: str, revision: str | None, sha256: str | None = None, refresh: bool = False) -> bytes:
    """From the hub's cache with no request, or else downloaded. Without `sha256`, the hub's own hash is checked."""
    with _failing_as(f"cannot download {file} from {repo}"):
        path = huggingface_hub.try_to_load_from_cache(repo, file, revision=revision)
        if refresh or not isinstance(path, str):
            # The download would try an unreachable hub again for half a minute.
            found = huggingface_hub.get_hf_file_metadata(url_of(repo, file, revision), timeout=TIMEOUT_SECONDS)
            if (found.size or 0) > MAX_MODEL_BYTES:
                raise ValueError(f"it is over the limit of {MAX_MODEL_BYTES:,} bytes")
            path = huggingface_hub.hf_hub_download(repo, file, revision=revision)
        content = read_bytes(path, MAX_MODEL_BYTES)
        if not _matches(content, sha256 or _published_hash(repo, file, Path(path))):
            # The client would hand out the same bytes for ever.
            for link in _chain(Path(path)):
                link.unlink(missing_ok=True)
            raise ValueError("what came does not have the right hash, and was deleted")
        return content


def _chain(path: Path) -> list[Path]:
    """A snapshot's file links to a blob, which after a Xet download links to a store that all repositories share."""
    return [path, *_chain(path.parent / path.readlink())] if path.is_symlink() else [path]


def _published_hash(repo: str, file: str, path: Path) -> str:
    """The file's ETag, which is the name of its blob. In the shared store it has a Xet hash, of another kind."""
    if path.is_symlink():
        return path.readlink().name
    # Without symlinks the client keeps no hash, so we ask once for that of the snapshot's commit.
    url = url_of(repo, file, path.parents[file.count("/")].name)

    def ask() -> bytes:
        return (huggingface_hub.get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS).etag or "").encode()

    try:
        return cached(("hash", url), ask).decode()
    except OfflineModeIsEnabled:
        log.warning("%s: its hash cannot be checked while HF_HUB_OFFLINE is set", path)
        return ""


def _matches(content: bytes, digest: str) -> bool:
    """The hub knows a large file by its SHA-256, and a small one as git does, by either of git's hashes."""
    if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", digest):
        return True  # A mirror's own ETag says nothing about the content.
    function = hashlib.sha1 if len(digest) == 40 else hashlib.sha256
    return any(function(head + content).hexdigest() == digest for head in (b"", b"blob %d\0" % len(content)))


def read_url(url: str, limit: int) -> bytes:
    """For a team's own server, which never gets the hub's token."""
    content, session = bytearray(), huggingface_hub.get_session()
    with _failing_as(f"cannot download {url}"), session.stream("GET", url, timeout=TIMEOUT_SECONDS) as response:
        if response.status_code != 200:
            raise ValueError(f"the server answered {response.status_code}")
        size = int(response.headers.get("content-length", 0))
        with huggingface_hub.utils.tqdm(total=size, unit="B", unit_scale=True, delay=1, disable=None) as bar:
            for chunk in response.iter_bytes():
                content += chunk
                bar.update(len(chunk))
                if max(size, len(content)) > limit:
                    raise ValueError(f"it is over the limit of {limit:,} bytes")
    return bytes(content)


def upload(repo: str, files: dict[str, bytes], public: bool, replace: bool) -> None:
    """One commit, so that a model and its page change together."""
    with _failing_as(f"cannot push to {repo}"):
        api = huggingface_hub.HfApi()
        api.create_repo(repo, private=not public, exist_ok=True)
        if not public and not api.model_info(repo).private:
            raise FacekitError(f"{repo}: is a public repository; add --public to publish the model there")
        if not replace and (taken := [name for name in files if api.file_exists(repo, name)]):
            raise FacekitError(f"{repo}: already has {taken[0]}; add --replace to overwrite it")
        additions = [huggingface_hub.CommitOperationAdd(name, content) for name, content in files.items()]
        api.create_commit(repo, additions, commit_message="Add a facekit model")
