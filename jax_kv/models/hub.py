"""A checkpoint's files, from a folder or the Hugging Face hub.

`snapshot_download` lists, downloads and caches them. This module adds the three things that it lacks: a retry
of each request, the difference between a file that is absent and one that is not downloaded, and the way
back to a complete download after its branch has moved.
"""

import contextlib
import glob
import logging
import os
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import tqdm, validate_repo_id

from jax_kv.escapes import escape_errors
from jax_kv.models.settings import Settings

_log = logging.getLogger(__name__)
_Result = TypeVar("_Result")

TEMPLATE_FOLDER = "additional_chat_templates"  # The one folder within a checkpoint that is read.
_USUAL_FILES = "generation_config.json", "tokenizer_config.json"


class Source:
    """The files of a folder. One that cannot be had raises an `OSError`, and a damaged one a `ValueError`.

    Attributes:
        name: The folder or the repository, for messages.
        files: The files that the checkpoint is known to have.
    """

    def __init__(self, folder: str | os.PathLike[str], files: set[str] | None = None) -> None:
        self.name = os.fspath(folder)
        self._folder = Path(folder).expanduser()
        if files is None:
            paths = *self._folder.iterdir(), *self._folder.glob(f"{TEMPLATE_FOLDER}/*")
            files = {path.relative_to(self._folder).as_posix() for path in paths if path.is_file()}
        self.files = files

    def has(self, filename: str) -> bool:
        return filename in self.files

    def fetch(self, *filenames: str) -> list[Path]:
        """The files' paths, once they are on this machine."""
        for filename in filenames:
            if filename not in self.files:
                raise self.explain_absence(filename)
        if wanted := [filename for filename in filenames if not (self._folder / filename).is_file()]:
            self._download(wanted)
        return [self._folder / filename for filename in filenames]

    def read_settings(self, filename: str, *, required: bool = False) -> Settings:
        """A JSON file. One that is optional counts as empty if the checkpoint does not have it."""
        where = f"{filename} of {self.name}"
        if not required and not self.has(filename):
            return Settings(where, {})
        [path] = self.fetch(filename)
        return Settings.read(where, path)

    def explain_absence(self, filename: str) -> OSError:
        return FileNotFoundError(
            f"{self.name} has no {filename}. Check that it is a complete checkpoint in the Hugging Face "
            "format"
        )

    def _download(self, filenames: list[str]) -> None:
        raise self.explain_absence(filenames[0])


class _Snapshot(Source):
    """One commit of a repository, in the client's cache. Its files are downloaded as they are asked for.

    Given the hub's `failure`, it serves what was downloaded earlier and asks the hub for nothing.
    """

    def __init__(self, name: str, folder: Path, failure: ConnectionError | None = None) -> None:
        listing = _read_listing(name, folder.name)
        super().__init__(folder, listing)
        self.name = name
        self._commit = folder.name
        self._failure = failure
        self._is_listed = listing is not None

    def has(self, filename: str) -> bool:
        """A download that lacks a file is no proof that the hub does, unless the hub has said so."""
        if filename in self.files or self._is_listed:
            return filename in self.files
        # Other programs fill the cache file by file, and leave a mark where the hub had no such file.
        is_marked = huggingface_hub.try_to_load_from_cache(self.name, filename, revision=self._commit)
        # Offline mode asks for the cache as it is, so there only a file that few checkpoints lack is missed.
        if is_marked or (constants.HF_HUB_OFFLINE and filename not in _USUAL_FILES):
            return False
        raise self.explain_absence(filename)

    def explain_absence(self, filename: str) -> OSError:
        if self._is_listed:
            return super().explain_absence(filename)
        return ConnectionError(
            f"the download of {self.name} lacks {filename}, which the hub may have: {self._failure}. To "
            f"use the download as it is, pass {self._folder}"
        )

    def _download(self, filenames: list[str]) -> None:
        try:
            if self._failure is not None:
                raise self._failure
            _download(self.name, self._commit, filenames)
        except ConnectionError as error:
            raise ConnectionError(f"the download of {self.name} lacks {filenames[0]}: {error}") from error


@escape_errors()
def read_checkpoint(
    name_or_folder: str | os.PathLike[str],
    revision: str | None,
    first_file: str,
    read: Callable[[Source], _Result],
) -> _Result:
    """Calls `read` on a folder, or on the newest commit of `revision` whose files can be had."""
    if _is_folder(name_or_folder):
        if revision is not None:
            raise ValueError(f"revision={revision!r} needs a hub name, but {name_or_folder} is a folder")
        return read(Source(name_or_folder))
    name = os.fspath(name_or_folder)
    revision = revision or constants.DEFAULT_REVISION
    earlier = _record_download(name, revision)
    try:
        return read(_open_snapshot(name, revision, first_file))
    except ConnectionError as error:
        for folder in reversed(earlier):
            with contextlib.suppress(OSError, ValueError):
                result = read(_Snapshot(name, folder, error))
                _log.warning("The hub failed, so %s is the earlier download of commit %s.", name, folder.name)
                return result
        raise
    finally:
        _record_download(name, revision)


def _is_folder(name_or_folder: object) -> bool:
    """True for a folder and False for a name on the hub. Anything else is refused."""
    if not isinstance(name_or_folder, str | os.PathLike):
        raise TypeError(f"name_or_folder must be a hub name or a folder, got {name_or_folder!r}")
    name = os.fspath(name_or_folder)
    if os.path.isdir(os.path.expanduser(name)):
        return True
    if os.path.isfile(os.path.expanduser(name)):
        raise NotADirectoryError(f"{name} is a file: pass the folder that holds the checkpoint")
    if isinstance(name_or_folder, str):
        with contextlib.suppress(errors.HFValidationError):
            validate_repo_id(name)
            return False
    raise FileNotFoundError(
        f"there is no folder {name!r}. Pass a checkpoint's folder, or a hub name as a string of the form "
        "'owner/model'"
    )


def _open_snapshot(name: str, revision: str, first_file: str) -> _Snapshot:
    """The commit that `revision` names on the hub, or else in the cache."""
    folder = _download(name, revision, [first_file])
    # With no listing, the hub has failed and the client has returned what another program downloaded.
    if _read_listing(name, folder.name) is None:
        try:
            _wait_for_hub(name, revision, first_file)
        except OSError as error:
            return _Snapshot(name, folder, ConnectionError(error))
        folder = _download(name, revision, [first_file])
    if _read_listing(name, folder.name) is None:
        return _Snapshot(name, folder, ConnectionError("the hub does not list its files. Try again later"))
    return _Snapshot(name, folder)


def _read_listing(name: str, commit: str) -> set[str] | None:
    """The commit's files by the hub's word, which `snapshot_download` stores. None if it has stored none."""
    try:
        return {file.path for file in huggingface_hub.get_cached_repo_tree(name, revision=commit)}
    except errors.CachedRepoTreeNotFoundError:
        return None


def _record_download(name: str, revision: str) -> list[Path]:
    """Records the cache's commit for `revision`, and gives the folders of all so recorded, oldest first.

    The client points a branch at its new commit as soon as it has fetched one file of it, and so loses sight
    of a complete download of the commit before.
    """
    repository = Path(constants.HF_HUB_CACHE).expanduser() / repo_folder_name(repo_id=name, repo_type="model")
    record = repository / f"jax_kv-{urllib.parse.quote(revision, safe='')}.commits"
    commits: list[str] = []
    with contextlib.suppress(OSError):  # The cache may be empty or read-only, and a commit has no ref.
        commits += record.read_text().split() if record.exists() else []
        commit = (repository / "refs" / revision).read_text()
        if commits[-1:] != [commit]:
            commits.append(commit)
            with record.open("a") as file:
                print(commit, file=file)
    return [repository / "snapshots" / commit for commit in commits]


def _download(name: str, revision: str, filenames: list[str]) -> Path:
    """The folder of the commit, with those of the files that the commit has."""

    def download() -> str:
        patterns = [glob.escape(filename) for filename in filenames]
        return huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=patterns, tqdm_class=_ProgressBar
        )

    try:
        return Path(download())
    except Exception:  # The client's HTTP library, and so these types, vary with its version.
        _wait_for_hub(name, revision, filenames[0])
    try:
        return Path(download())
    except Exception as error:
        raise _explain_failure(name, revision, error) from error


def _wait_for_hub(name: str, revision: str, filename: str) -> None:
    """Returns once the hub answers, waiting out a rate limit or a server error, or raises why it does not.

    `snapshot_download` gives up at the first error of most of its requests. The client retries this one.
    """
    url = huggingface_hub.hf_hub_url(name, filename, revision=revision)
    try:
        try:
            huggingface_hub.get_hf_file_metadata(url)  # With no network, this fails at once.
        except errors.HfHubHTTPError:
            huggingface_hub.get_hf_file_metadata(url, retry_on_errors=True)
    except errors.RemoteEntryNotFoundError:
        return
    except Exception as error:
        raise _explain_failure(name, revision, error) from error


def _explain_failure(name: str, revision: str, error: BaseException) -> OSError:
    """One sentence on why the hub gave nothing, and one on the cure."""
    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    match error:
        case errors.GatedRepoError():
            cure = "Accept its terms on its hub page, then run `hf auth login` or set HF_TOKEN"
            return PermissionError(f"{name} is gated. {cure}")
        case errors.RevisionNotFoundError():
            cure = "Pass one of its branches, tags or commits"
            return FileNotFoundError(f"{name} has no revision {revision!r}. {cure}")
        case errors.HfHubHTTPError(response=response) if response.status_code in (401, 403, 404):
            return FileNotFoundError(
                f"{name!r} is neither a folder nor a model that the hub offers you (HTTP "
                f"{response.status_code}). Check the spelling; for a private model, run `hf auth login` or "
                "set HF_TOKEN"
            )
        case errors.HfHubHTTPError(response=response):
            cause = f"the hub answered HTTP {response.status_code} to the download of {name}. Try again later"
        case errors.OfflineModeIsEnabled():
            cause = f"cannot download {name} in offline mode. Unset HF_HUB_OFFLINE"
        case OSError(errno=int()) if not isinstance(error, ConnectionError):
            return OSError(f"cannot store {name} ({error}). Set HF_HOME to a writable folder with room")
        case _:
            reason = str(error).partition("\n")[0] or type(error).__name__
            cause = f"cannot reach the hub to download {name} ({reason}). Check the network"
    return ConnectionError(f"{cause}, or pass a folder")


class _ProgressBar(tqdm):
    """Shows only on a terminal, and only while it runs."""

    def __init__(self, *args: object, **options: object) -> None:
        super().__init__(*args, **{"disable": None, **options, "leave": False})
