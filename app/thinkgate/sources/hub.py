"""A model's repository on Hugging Face, with the cache standing in when the hub does not answer.

Only this module imports Hugging Face's client, and whatever that raises leaves here as a `SetupError` with the cause
and the cure.

The client downloads only whole files, and a GGUF file's metadata is a tiny part of one. So this module reads such a
file's *head* itself, which is as much of its start as the reader takes, and keeps that in the cache.
"""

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
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    disable_progress_bars,
    filter_repo_objects,
)

from ..core.errors import SetupError

log = logging.getLogger("thinkgate")

_MISSING = "there is no such repository, or it is private and needs an HF_TOKEN that may read it"
_LONGEST_CAUSE = 200  # characters

# The library's warnings reach our log anyway, and its progress bars are for people.
logging.getLogger("huggingface_hub").handlers.clear()
if not sys.stderr.isatty():
    disable_progress_bars()


class HubRepository:
    """One revision of a repository. Making one asks the hub for its list of files, with a time limit."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self._name = name
        self._revision = revision
        self._label = name
        if revision:
            self._label += f"@{revision}"
        self._heads = _SavedHeads(name, revision)
        self._commit: str | None = None
        self.outage: SetupError | None = None  # why the cache stands in, if it does
        self.names: list[str] = []  # of its files
        with self._explained():
            self._list_files()
            self._cached = self._cached_files()

    def path(self, name: str) -> Path | None:
        """A file on the disk, downloaded if need be. None if the repository has no such file."""
        if name in self._cached or self.outage or name not in self.names:
            return self._cached.get(name)
        with self._explained():
            return Path(huggingface_hub.hf_hub_download(self._name, name, revision=self._revision))

    def folder(self, wanted: list[str], unwanted: list[str]) -> Path:
        """A folder with every file that the patterns select. If the download fails, a whole earlier copy will do."""
        names = list(filter_repo_objects(self.names, allow_patterns=wanted, ignore_patterns=unwanted))
        earlier = self._cached_folder()
        if earlier and all(name in self._cached for name in names):
            return earlier
        try:
            with self._explained(), self._keeping(earlier):
                return self._download(names)
        except SetupError as error:
            if not earlier or not all((earlier / name).is_file() for name in names):
                raise
            log.warning(
                "warning: using the cached copy of %s, since a newer one is not to be had: %s.", self._label, error
            )
            return earlier

    @contextmanager
    def head(self, name: str, limit: int) -> Iterator[BinaryIO]:
        """Up to `limit` bytes from the start of a large file. Only what is read is downloaded, and that is cached."""
        with self._explained():
            path = self._cached.get(name) or self._heads.find(self._commit).get(name)
            if path:
                with path.open("rb") as file:
                    yield file
                return
            url = huggingface_hub.hf_hub_url(self._name, name, revision=self._revision)
            headers = build_hf_headers() | {"range": f"bytes=0-{limit - 1}"}
            timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
            with huggingface_hub.get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
                huggingface_hub.hf_raise_for_status(response)
                download = _Download(response.iter_bytes())
                yield io.BufferedReader(download)
        with suppress(OSError):  # the cache may be read-only
            self._heads.save(str(self._commit), name, download.received)

    def _list_files(self) -> None:
        """Asks the hub for the revision's files. If it does not give them, those in the cache have to do."""
        try:
            info = huggingface_hub.HfApi().model_info(
                self._name, revision=self._revision, timeout=constants.HF_HUB_ETAG_TIMEOUT
            )
        except RevisionNotFoundError:
            raise
        except Exception as error:  # the hub's client raises errors of many unrelated kinds
            self.names = sorted({*self._cached_files(), *self._heads.find(None)})
            if not self.names:
                raise
            self.outage = self._failure(error)
            if not isinstance(error, OfflineModeIsEnabled):
                log.warning("warning: using the cached copy of %s: %s.", self._label, _cause_of(error))
        else:
            self._commit = info.sha
            self.names = sorted(file.rfilename for file in info.siblings or ())

    def _cached_files(self) -> dict[str, Path]:
        """What the cache holds of this revision, unless the hub has a newer commit."""
        folder = self._cached_folder()
        if folder is None or self._commit not in (None, folder.name):
            return {}
        return {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}

    def _cached_folder(self) -> Path | None:
        """The folder of the commit that the cache last knew for this revision."""
        try:
            folder = huggingface_hub.snapshot_download(
                self._name, revision=self._revision, ignore_patterns=["*"], local_files_only=True
            )
        except LocalEntryNotFoundError:
            return None
        return Path(folder)

    def _download(self, names: list[str]) -> Path:
        """Downloads each file by the revision's name, since a mirror may lack the commit that its listing gives."""
        folders = set()
        for name in names:
            path = Path(huggingface_hub.hf_hub_download(self._name, name, revision=self._revision))
            folders.add(path.parents[name.count("/")])
        if len(folders) != 1:
            raise SetupError(f"'{self._label}' has no file of a model, or has changed during the download")
        return folders.pop()

    @contextmanager
    def _keeping(self, earlier: Path | None) -> Iterator[None]:
        """Points the cache back at an earlier copy if a download fails. Its first file points it at the new commit."""
        try:
            yield
        except BaseException:
            if earlier:
                reference = earlier.parent.with_name("refs") / (self._revision or "main")
                with suppress(OSError):  # the cache may be read-only
                    reference.write_text(earlier.name)
            raise

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Turns any error of the hub's client into a SetupError."""
        try:
            yield
        except SetupError:
            raise
        except Exception as error:
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> SetupError:
        cause = _cause_of(error)
        return SetupError(f"'{self._label}' is no file or folder, and Hugging Face did not give it: {cause}")


class _Download(io.RawIOBase):
    """A response's body as a file, which remembers all that has arrived."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.received = bytearray()
        self._chunks = chunks
        self._position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._position == len(self.received):
            self.received += next(self._chunks, b"")
        data = self.received[self._position : self._position + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class _SavedHeads:
    """The heads of one revision's files, in the part of Hugging Face's cache that is meant for other libraries."""

    def __init__(self, name: str, revision: str | None) -> None:
        folder_name = quote(f"{name}@{revision or 'main'}", safe="@")
        self._folder = Path(constants.HF_ASSETS_CACHE, "thinkgate", folder_name)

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


def _cause_of(error: BaseException) -> str:
    """A clause that says why Hugging Face did not give a repository, and what to do about it."""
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
            if get_token():
                return "the hub did not accept the token; check HF_TOKEN"
            return _MISSING
        case HfHubHTTPError():
            cause = f"{constants.ENDPOINT} answered with status {error.response.status_code}"
            if error.server_message:
                cause += f" ({_one_line(error.server_message)})"
            return cause
        case HFValidationError():
            return "that is not a valid repository name"
        case OfflineModeIsEnabled():
            return "HF_HUB_OFFLINE is set, and the cache lacks it"
    if error.__cause__:  # the client wraps what went wrong, often in an error about the cache
        return _cause_of(error.__cause__)
    if isinstance(error.__context__ or error, TimeoutError):
        return f"{constants.ENDPOINT} did not answer in time"
    return f"the download from {constants.ENDPOINT} failed: {_one_line(str(error)) or type(error).__name__}"


def _one_line(text: str) -> str:
    return " ".join(text.split())[:_LONGEST_CAUSE].rstrip(".")
