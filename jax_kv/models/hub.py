"""A checkpoint's files, from a folder or the Hugging Face hub."""

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import validate_repo_id

TEMPLATE_FOLDER = "additional_chat_templates"  # The one folder within a checkpoint that is read.


class Source:
    """The files of a folder or of a hub repository, downloaded one by one on demand.

    Where the hub cannot be reached, an earlier download stands in for it. Whatever is not to be had
    raises an `OSError`, and a damaged file a `ValueError`.

    Attributes:
        name: The folder or the repository, for messages.
        files: The names of its files.
    """

    def __init__(self, name_or_folder: str | os.PathLike[str], *, revision: str | None = None) -> None:
        if not isinstance(name_or_folder, str | os.PathLike):
            raise TypeError(f"name_or_folder must be a hub name or a folder, got {name_or_folder!r}")
        self.name = os.fspath(name_or_folder)
        self._revision = revision
        self._commit: str | None = None  # Set while files come from the hub.
        self._hub_failure: Exception | None = None  # Set while they come from an earlier download.
        self._folder = Path(os.path.expanduser(self.name))
        if self.name and os.path.isdir(self._folder):
            if revision is not None:
                raise ValueError(f"revision={revision!r} needs a hub name, but {self.name} is a folder")
            self.files = _files_in(self._folder)
        elif os.path.isfile(self._folder):
            raise NotADirectoryError(f"{self.name} is a file: pass the folder that holds the checkpoint")
        elif isinstance(name_or_folder, str) and _is_hub_name(self.name):
            self.files = self._files_on_hub()
        else:
            raise FileNotFoundError(
                f"there is no folder {self.name!r}. Pass a checkpoint's folder, or a hub name as a string "
                "of the form 'owner/model'"
            )

    def fetch(self, filename: str) -> Path:
        """The path of one of `files`. A download shows its progress on standard error."""
        if filename not in self.files:
            raise self.missing(filename)
        if self._commit is None:
            return self._folder / filename
        cached = self._cached(filename)
        if cached is not None and self._is_current(cached, filename):
            return cached
        # Asking by revision records it for later use offline. If it has moved since, keep to one commit.
        path = self._download(filename, self._revision)
        return path if self._is_current(path, filename) else self._download(filename, self._commit)

    def read_json(self, filename: str) -> dict[str, Any]:
        """The object in a JSON file: UTF-8, 16 or 32, with or without a byte-order mark."""
        path = self.fetch(filename)
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON ({error}). Mend it or download it again") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object, got {type(content).__name__}")
        return content

    def missing(self, filename: str) -> OSError:
        """The error for a file that is needed and absent."""
        if self._hub_failure is None:
            return FileNotFoundError(
                f"{self.name} has no {filename}. Check that it is a complete checkpoint in the Hugging Face "
                "format"
            )
        return ConnectionError(
            f"the earlier download of {self.name} lacks {filename}: {self._explain(self._hub_failure)}"
        )

    def _files_on_hub(self) -> frozenset[str]:
        try:
            info = huggingface_hub.HfApi().model_info(
                self.name, revision=self._revision, timeout=constants.HF_HUB_ETAG_TIMEOUT
            )
        except Exception as error:  # The hub changes its HTTP client, and so these types, between versions.
            cached = self._cached("config.json") or self._cached("tokenizer.json")
            if cached is None:
                raise self._explain(error) from error
            self._folder, self._hub_failure = cached.parent, error
            return _files_in(self._folder)
        self._commit = info.sha
        names = (file.rfilename for file in info.siblings or ())
        return frozenset(name for name in names if name.rpartition("/")[0] in ("", TEMPLATE_FOLDER))

    def _is_current(self, path: Path, filename: str) -> bool:
        """The hub's cache has a folder for each commit."""
        return path.parents[filename.count("/")].name == self._commit

    def _download(self, filename: str, revision: str | None) -> Path:
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, filename, revision=revision))
        except errors.LocalEntryNotFoundError as error:
            raise self._explain(error.__cause__ or error) from error
        except Exception as error:
            raise self._explain(error) from error

    def _cached(self, filename: str) -> Path | None:
        path = huggingface_hub.try_to_load_from_cache(self.name, filename, revision=self._revision)
        return Path(path) if isinstance(path, str) else None

    def _explain(self, error: BaseException) -> OSError:
        """One sentence on why the hub gave nothing, and one on the cure."""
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
        reason = f"HTTP {status}" if status else str(error).partition("\n")[0] or type(error).__name__
        return ConnectionError(
            f"cannot reach the hub to download {self.name} ({reason}). Check the network, or pass a folder"
        )


def _files_in(folder: Path) -> frozenset[str]:
    paths = *folder.iterdir(), *folder.glob(f"{TEMPLATE_FOLDER}/*")
    return frozenset(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def _is_hub_name(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True
