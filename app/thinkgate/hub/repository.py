"""A model's repository on Hugging Face, with the cache standing in when the hub does not answer."""

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers, disable_progress_bars  # type: ignore[attr-defined]

from ..core.errors import SetupError
from .failures import cause_of
from .heads import Download, SavedHeads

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
