"""A checkpoint's files, from a folder or the Hugging Face hub."""

import contextlib
import functools
import glob
import json
import logging
import os
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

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


@escape_errors()
def read_checkpoint(
    name_or_folder: str | os.PathLike[str],
    revision: str | None,
    main_file: str,
    read: Callable[["Source"], _Result],
) -> _Result:
    """Calls `read` on a folder, or on the newest commit of `revision` whose files can be had.

    The client points a branch at its new commit as soon as it has fetched one file of it, and so loses sight
    of a complete download of the commit before. The branch's earlier commits are recorded for that case.
    """
    if _is_local(name_or_folder):
        return read(Source(name_or_folder, revision=revision))
    name = os.fspath(name_or_folder)
    commits = _record_commit(name, revision)
    try:
        return read(Source(name, revision=revision, main_file=main_file))
    except ConnectionError as error:
        for commit in reversed(commits):
            with contextlib.suppress(OSError, ValueError):
                result = read(Source(name, revision=commit, main_file=main_file, hub_failure=error))
                _log.warning("The hub failed, so %s is the earlier download of commit %s.", name, commit)
                return result
        raise
    finally:
        _record_commit(name, revision)


class Source:
    """The files of a folder, or of one commit of a hub repository, which are downloaded on demand.

    A file that cannot be obtained raises an `OSError`, and a damaged file a `ValueError`. Given a
    `hub_failure`, it uses what was downloaded earlier and asks the hub for nothing.

    Attributes:
        name: The folder or the repository, for messages.
        files: The names of the files that it is known to have. To learn that a file is absent, ask `has`.
    """

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        *,
        revision: str | None = None,
        main_file: str = "config.json",
        hub_failure: OSError | None = None,
    ) -> None:
        is_local = _is_local(name_or_folder)
        self.name = os.fspath(name_or_folder)
        self._revision = revision
        self._main_file = main_file
        self._hub_failure = hub_failure
        if is_local:
            if revision is not None:
                raise ValueError(f"revision={revision!r} needs a hub name, but {self.name} is a folder")
            self._folder = Path(self.name).expanduser()
            listed: frozenset[str] | None = _files_in(self._folder)
        else:
            self._folder = self._download([main_file], revision)
            listed = self._list_files()
        self._is_listed = listed is not None
        self.files = _files_in(self._folder) if listed is None else listed

    def has(self, filename: str) -> bool:
        """Whether the checkpoint has this file. A download that lacks it is no proof that the hub does."""
        if filename in self.files or self._is_listed:
            return filename in self.files
        # Other programs fill the cache file by file, and leave a mark where the hub had no such file.
        is_marked = huggingface_hub.try_to_load_from_cache(self.name, filename, revision=self._folder.name)
        # Offline mode asks for the cache as it is, so there only a file that few checkpoints lack is missed.
        if is_marked or (constants.HF_HUB_OFFLINE and filename not in _USUAL_FILES):
            return False
        raise self.missing(filename)

    def fetch(self, *filenames: str) -> list[Path]:
        """The paths of some of `files`. A download shows its progress on standard error."""
        for filename in filenames:
            if filename not in self.files:
                raise self.missing(filename)
        if wanted := [filename for filename in filenames if not (self._folder / filename).is_file()]:
            try:
                self._download(wanted, self._folder.name)  # The cache names a folder after its commit.
            except ConnectionError as error:
                raise ConnectionError(f"the download of {self.name} lacks {wanted[0]}: {error}") from error
        return [self._folder / filename for filename in filenames]

    def read_json(self, filename: str) -> dict[str, Any]:
        """The object in a JSON file: UTF-8, 16 or 32, with or without a byte-order mark."""
        [path] = self.fetch(filename)
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON ({error}). Mend it or download it again") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object, got {type(content).__name__}")
        return content

    def read_settings(self, filename: str) -> Settings:
        """A JSON file, which counts as empty if the checkpoint does not have it."""
        return Settings(f"{filename} of {self.name}", self.read_json(filename) if self.has(filename) else {})

    def missing(self, filename: str) -> OSError:
        """The error for a file that is needed and absent."""
        if self._is_listed:
            return FileNotFoundError(
                f"{self.name} has no {filename}. Check that it is a complete checkpoint in the Hugging Face "
                "format"
            )
        return ConnectionError(
            f"the download of {self.name} lacks {filename}, which the hub may have: {self._hub_failure}. To "
            f"use the download as it is, pass {self._folder}"
        )

    def _download(self, filenames: list[str], revision: str | None) -> Path:
        """The folder of the commit, with those of the files that the commit has."""
        download = functools.partial(
            huggingface_hub.snapshot_download,
            self.name,
            revision=revision,
            allow_patterns=[glob.escape(filename) for filename in filenames],
            local_files_only=self._hub_failure is not None,
            tqdm_class=_ProgressBar,
        )
        try:
            return Path(download())
        except Exception:  # The client's HTTP library, and so these types, vary with its version.
            self._wait_for_hub()
        try:
            return Path(download())
        except Exception as error:
            raise self._explain(error) from error

    def _list_files(self) -> frozenset[str] | None:
        """The commit's files by the hub's word, which `snapshot_download` stores. None if it gave none."""
        if (listed := _read_listing(self.name, self._folder)) is not None:
            return listed
        # The hub failed, and the client returned what some other program had downloaded.
        try:
            self._wait_for_hub()
        except OSError as error:
            self._hub_failure = error
            return None
        self._folder = self._download([self._main_file], self._revision)
        if (listed := _read_listing(self.name, self._folder)) is None:
            self._hub_failure = ConnectionError("the hub does not list its files. Try again later")
        return listed

    def _wait_for_hub(self) -> None:
        """Returns once the hub answers, or raises the reason why it does not.

        `snapshot_download` gives up at the first error of most of its requests. The client retries this one.
        """
        if self._hub_failure is not None:
            raise self._hub_failure
        url = huggingface_hub.hf_hub_url(self.name, self._main_file, revision=self._revision)
        try:
            try:
                huggingface_hub.get_hf_file_metadata(url)  # With no network, this fails at once.
            except errors.HfHubHTTPError:
                huggingface_hub.get_hf_file_metadata(url, retry_on_errors=True)
        except errors.RemoteEntryNotFoundError:
            return
        except Exception as error:
            raise self._explain(error) from error

    def _explain(self, error: BaseException) -> OSError:
        """One sentence on why the hub gave nothing, and one on the cure."""
        if isinstance(error, errors.LocalEntryNotFoundError):
            error = error.__cause__ or error
        if isinstance(error, errors.GatedRepoError):
            return PermissionError(
                f"{self.name} is gated. Accept its terms on its hub page, then run `hf auth login` or set "
                "HF_TOKEN"
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return FileNotFoundError(
                f"{self.name} has no revision {self._revision!r}. Pass one of its branches, tags or commits"
            )
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if status in (401, 403, 404):
            return FileNotFoundError(
                f"{self.name!r} is neither a folder nor a model that the hub offers you (HTTP {status}). "
                "Check the spelling; for a private model, run `hf auth login` or set HF_TOKEN"
            )
        if isinstance(error, errors.OfflineModeIsEnabled):
            return ConnectionError(
                f"cannot download {self.name} in offline mode. Unset HF_HUB_OFFLINE, or pass a folder"
            )
        if isinstance(error, OSError) and error.errno is not None and not isinstance(error, ConnectionError):
            return OSError(f"cannot store {self.name} ({error}). Set HF_HOME to a writable folder with room")
        if status is not None:
            return ConnectionError(
                f"the hub answered HTTP {status} to the download of {self.name}. Try again later, or pass a "
                "folder"
            )
        reason = str(error).partition("\n")[0] or type(error).__name__
        return ConnectionError(
            f"cannot reach the hub to download {self.name} ({reason}). Check the network, or pass a folder"
        )


def _files_in(folder: Path) -> frozenset[str]:
    paths = *folder.iterdir(), *folder.glob(f"{TEMPLATE_FOLDER}/*")
    return frozenset(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def _read_listing(name: str, snapshot: Path) -> frozenset[str] | None:
    try:
        tree = huggingface_hub.get_cached_repo_tree(name, revision=snapshot.name)
    except errors.CachedRepoTreeNotFoundError:
        return None
    return frozenset(file.path for file in tree)


def _record_commit(name: str, revision: str | None) -> list[str]:
    """Records the commit that the client's cache has for `revision`. Gives all so recorded, oldest first."""
    repository = Path(constants.HF_HUB_CACHE).expanduser() / repo_folder_name(repo_id=name, repo_type="model")
    revision = revision or constants.DEFAULT_REVISION
    record = repository / f"jax_kv-{urllib.parse.quote(revision, safe='')}.commits"
    commits: list[str] = []
    with contextlib.suppress(OSError):  # The cache may be empty or read-only, and a commit has no ref.
        commits += record.read_text().split() if record.exists() else []
        commit = (repository / "refs" / revision).read_text()
        if commits[-1:] != [commit]:
            commits.append(commit)
            with record.open("a") as file:
                print(commit, file=file)
    return commits


def _is_local(name_or_folder: object) -> bool:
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


class _ProgressBar(tqdm):
    """Shows only on a terminal, and only while it runs."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{"disable": None, **options, "leave": False})
