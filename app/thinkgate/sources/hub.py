"""A model's repository on Hugging Face, with the cache standing in when the hub does not answer."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote, unquote

import huggingface_hub
from huggingface_hub import constants, get_token
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import build_hf_headers, disable_progress_bars  # type: ignore[attr-defined]

from ..core.errors import SetupError

# Says why Hugging Face did not give a repository, and what to do about it.

_MISSING = "there is no such repository, or it is private and needs an HF_TOKEN that may read it"


def cause_of(error: BaseException) -> str:
    """A clause that names the cause."""
    match error:
        case GatedRepoError() if get_token():
            return "it is gated, and the account of HF_TOKEN or the saved login has no access; ask on the model's page"
        case GatedRepoError():
            return "it is gated; accept its terms on the model's page, and set HF_TOKEN"
        case RevisionNotFoundError():
            return "it has no such branch, tag or commit"
        case RepositoryNotFoundError():
            return _MISSING
        case HfHubHTTPError() if error.response.status_code == 401:
            return "the hub did not accept the token; check HF_TOKEN" if get_token() else _MISSING
        case HfHubHTTPError():
            status = f"{constants.ENDPOINT} answered with status {error.response.status_code}"
            return f"{status} ({_one_line(error.server_message)})" if error.server_message else status
        case HFValidationError():
            return "that is not a valid repository name"
        case OfflineModeIsEnabled():
            return "HF_HUB_OFFLINE is set, and the cache lacks it"
    if error.__cause__:  # the client wraps what went wrong, often in an error about the cache
        return cause_of(error.__cause__)
    if isinstance(error.__context__ or error, TimeoutError):
        return f"{constants.ENDPOINT} did not answer in time"
    return f"the download from {constants.ENDPOINT} failed: {_one_line(str(error)) or type(error).__name__}"


def _one_line(text: str) -> str:
    return " ".join(text.split())[:200].rstrip(".")


# The head of a file is as much of its start as a reader took. The hub's client knows only whole files.


class Download(io.RawIOBase):
    """A response's body as a file, which remembers all that has arrived."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.received = bytearray()
        self._chunks, self._position = chunks, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._position == len(self.received):
            self.received += next(self._chunks, b"")
        data = self.received[self._position : self._position + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class SavedHeads:
    """The heads of one revision's files, in the part of Hugging Face's cache that is meant for other libraries."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._folder = Path(constants.HF_ASSETS_CACHE, "thinkgate", quote(f"{name}@{revision or 'main'}", safe="@"))

    def find(self, commit: str | None) -> dict[str, Path]:
        """Each file's head at a commit, or its newest head if the commit is not known."""
        heads = {}
        for path in sorted(self._folder.glob("*.head"), key=os.path.getmtime):
            saved_commit, _, name = unquote(path.stem).partition("/")
            if commit in (None, saved_commit):
                heads[name] = path
        return heads

    def save(self, commit: str, name: str, head: bytearray) -> None:
        path = self._folder / (quote(f"{commit}/{name}", safe="") + ".head")
        unfinished = path.with_suffix(f".{os.urandom(4).hex()}")  # another worker may be saving or reading it too
        self._folder.mkdir(parents=True, exist_ok=True)
        unfinished.write_bytes(head)
        unfinished.replace(path)


log = logging.getLogger("thinkgate")

# The library's warnings reach our log anyway, and its progress bars are for people.
logging.getLogger("huggingface_hub").handlers.clear()
if not sys.stderr.isatty():
    disable_progress_bars()


class HubRepository:
    """One revision of a repository. Making one asks the hub for its list of files, with a time limit."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self._name, self._revision = name, revision
        self._label = f"{name}@{revision}" if revision else name
        self._heads = SavedHeads(name, revision)
        self._commit: str | None = None
        self.outage: SetupError | None = None  # why the cache stands in, if it does
        with self._explained():
            try:
                info = huggingface_hub.HfApi().model_info(
                    name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT
                )
            except RevisionNotFoundError:
                raise
            except Exception as error:  # the hub's client raises errors of many unrelated kinds
                self.names = sorted({*self._cached_files(), *self._heads.find(None)})
                if not self.names:
                    raise
                self.outage = self._failure(error)
                if not isinstance(error, OfflineModeIsEnabled):
                    log.warning("warning: using the cached copy of %s: %s.", self._label, cause_of(error))
            else:
                self._commit, self.names = info.sha, sorted(file.rfilename for file in info.siblings or ())
            self._cached = self._cached_files()

    def path(self, name: str) -> Path | None:
        """A file on the disk, downloaded if need be. None if the repository has no such file."""
        if name in self._cached or self.outage or name not in self.names:
            return self._cached.get(name)
        with self._explained():
            return Path(huggingface_hub.hf_hub_download(self._name, name, revision=self._revision))

    def folder(self, wanted: list[str], unwanted: list[str]) -> Path:
        """A folder with every file that the patterns select."""
        try:
            return self._snapshot(wanted, unwanted, cached_only=bool(self.outage))
        except Exception as error:
            raise self.outage or self._failure(error) from None

    @contextmanager
    def head(self, name: str, limit: int) -> Iterator[BinaryIO]:
        """Up to `limit` bytes from the start of a large file. Only what is read is downloaded, and that is cached."""
        with self._explained():
            if path := self._cached.get(name) or self._heads.find(self._commit).get(name):
                with path.open("rb") as file:
                    yield file
                return
            url = huggingface_hub.hf_hub_url(self._name, name, revision=self._commit)
            headers = build_hf_headers() | {"range": f"bytes=0-{limit - 1}"}
            timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
            with huggingface_hub.get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
                huggingface_hub.hf_raise_for_status(response)
                download = Download(response.iter_bytes())
                yield io.BufferedReader(download)
        with suppress(OSError):  # the cache may be read-only
            self._heads.save(str(self._commit), name, download.received)

    def _cached_files(self) -> dict[str, Path]:
        """What the cache holds of this revision, unless the hub has a newer commit."""
        try:
            folder = self._snapshot(None, ["*"], cached_only=True)
        except LocalEntryNotFoundError:
            return {}
        files = folder.rglob("*") if self._commit in (None, folder.name) else ()
        return {file.relative_to(folder).as_posix(): file for file in files if file.is_file()}

    def _snapshot(self, wanted: list[str] | None, unwanted: list[str], cached_only: bool) -> Path:
        return Path(
            huggingface_hub.snapshot_download(
                self._name,
                revision=self._revision,
                allow_patterns=wanted,
                ignore_patterns=unwanted,
                local_files_only=cached_only,
            )
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except SetupError:
            raise
        except Exception as error:
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> SetupError:
        return SetupError(f"'{self._label}' is no file or folder, and Hugging Face did not give it: {cause_of(error)}")
