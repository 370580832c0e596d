"""A checkpoint's files, from a folder or the Hugging Face hub."""

import functools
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

    When the hub fails, an earlier download is used if it includes `main_file`. A file that cannot be
    obtained raises an `OSError`, and a damaged file a `ValueError`.

    Attributes:
        name: The folder or the repository, for messages.
        files: The names of its files.
    """

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        *,
        revision: str | None = None,
        main_file: str = "config.json",
    ) -> None:
        if not isinstance(name_or_folder, str | os.PathLike):
            raise TypeError(f"name_or_folder must be a hub name or a folder, got {name_or_folder!r}")
        self.name = os.fspath(name_or_folder)
        self._revision = revision
        self._commit: str | None = None  # The first download's. Later downloads keep to that commit.
        self._folder: Path | None = None  # None if the files come from the hub.
        self._hub_failure: Exception | None = None  # Set if the folder is an earlier download.
        path = os.path.expanduser(self.name)
        if os.path.isdir(path):
            if revision is not None:
                raise ValueError(f"revision={revision!r} needs a hub name, but {self.name} is a folder")
            self._folder = Path(path)
            self.files = _files_in(self._folder)
        elif os.path.isfile(path):
            raise NotADirectoryError(f"{self.name} is a file: pass the folder that holds the checkpoint")
        elif isinstance(name_or_folder, str) and _is_hub_name(self.name):
            try:
                self.files = self._files_on_hub(main_file)
            except Exception as error:
                raise self._explain(error) from error
        else:
            raise FileNotFoundError(
                f"there is no folder {self.name!r}. Pass a checkpoint's folder, or a hub name as a string "
                "of the form 'owner/model'"
            )

    def fetch(self, filename: str) -> Path:
        """The path of one of `files`. A download shows its progress on standard error."""
        if filename not in self.files:
            raise self.missing(filename)
        if self._folder is not None:
            return self._folder / filename
        try:
            return self._download(filename)
        except Exception as error:
            raise self._explain(error) from error

    def read_json(self, filename: str) -> dict[str, Any]:
        """The object in a JSON file: UTF-8, 16 or 32, with or without a byte-order mark."""
        path = self.fetch(filename)
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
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

    def _files_on_hub(self, main_file: str) -> frozenset[str]:
        api = huggingface_hub.HfApi()
        try:  # The client never retries this request, so with no network it fails at once.
            info = api.model_info(self.name, revision=self._revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            return frozenset(file.rfilename for file in info.siblings or ())
        except Exception as error:  # The client's HTTP library, and so these types, vary with its version.
            earlier = huggingface_hub.try_to_load_from_cache(self.name, main_file, revision=self._revision)
            if isinstance(earlier, str):
                self._folder, self._hub_failure = Path(earlier).parent, error
                return _files_in(self._folder)
            if not isinstance(error, errors.HfHubHTTPError):
                raise
        # An HTTP error may be transient. From huggingface_hub 2.1, this request is retried with a backoff.
        return frozenset(api.list_repo_files(self.name, revision=self._revision))

    def _download(self, filename: str) -> Path:
        download = functools.partial(
            huggingface_hub.hf_hub_download, self.name, filename, revision=self._commit or self._revision
        )
        try:
            path = Path(download())
        except errors.HfHubHTTPError as error:
            if not error.response.is_server_error:
                raise
            path = Path(download())  # The client retries a 5xx everywhere but in the transfer itself.
        self._commit = path.parents[filename.count("/")].name  # The cache has a folder for each commit.
        return path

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


def _is_hub_name(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True
