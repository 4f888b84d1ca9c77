"""Uploads an export to the Hugging Face Hub, which `HF_ENDPOINT` and `HF_TOKEN` configure."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from preferent.errors import ConfigError, ServerError
from preferent.runs.adapter_base import BASE_FILENAME
from preferent.text.data import trained_prompts

logger = logging.getLogger(__name__)

# transformers would load these files of an earlier upload in preference to the new weights.
_WEIGHT_PATTERNS = [
    "adapter_config.json",
    "adapter_model.safetensors",
    BASE_FILENAME,
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
]


class HubRepository:
    """The constructor creates the repository, so that a missing permission is found before the export."""

    def __init__(self, name: str, is_public: bool) -> None:
        try:
            validate_repo_id(name)
        except HFValidationError as error:
            raise ConfigError(f"--push-to-hub {name!r} must have the form OWNER/NAME. {error}") from error
        self._api, self._is_new, self._is_public = HfApi(), True, is_public
        with _translate_hub_errors(
            name, "Set HF_TOKEN to a token with write access, or run `hf auth login`."
        ):
            try:
                self.name = self._api.create_repo(name, private=not is_public).repo_id
                return
            except HfHubHTTPError as error:
                # A token may have write access to a repository without the permission to create one.
                if error.response.status_code not in (HTTPStatus.CONFLICT, HTTPStatus.FORBIDDEN):
                    raise
            self.name = name if "/" in name else f"{self._api.whoami()['name']}/{name}"
            self._is_new, self._is_public = False, not self._api.model_info(self.name).private
        if self._is_public and not is_public:
            raise ConfigError(
                f"--push-to-hub {name} exists and is public. Pass --public to upload to it, or name another."
            )
        if is_public and not self._is_public:
            logger.warning(f"{name} exists and stays private. Change its visibility in its Hub settings.")

    def upload_directory(self, directory: Path) -> None:
        replaces_weights = not self._is_new and any(directory.glob("*.safetensors"))
        with _translate_hub_errors(self.name, f"The export is complete in {directory}."):
            self._api.upload_folder(
                repo_id=self.name,
                folder_path=directory,
                commit_message="Upload model with preferent",
                # It lets a reader test whether a given prompt was in the training data.
                ignore_patterns=[trained_prompts.FILE_NAME] if self._is_public else None,
                delete_patterns=_WEIGHT_PATTERNS if replaces_weights else None,
            )
        visibility = "public" if self._is_public else "private"
        logger.info(f"Uploaded to {self._api.endpoint}/{self.name} ({visibility}).")


@contextmanager
def _translate_hub_errors(name: str, hint: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client raises the errors of its HTTP library and of hf_xet unwrapped.
        cause = " ".join(str(error).split())
        raise ServerError(f"--push-to-hub {name} failed ({type(error).__name__}): {cause}\n{hint}") from error
