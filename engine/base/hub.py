"""Downloads. Each is pinned to a checksum, and a server that does not answer costs only seconds."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ganforge.base.errors import UserError

WEIGHTS = "model.safetensors"
WAIT_SECONDS = 10  # for a server's next byte. The hub's client has HF_HUB_ETAG_TIMEOUT, with this default.


class HubModel(NamedTuple):
    name: str  # what users call it
    repository: str  # on Hugging Face
    revision: str
    sha256: str  # of its WEIGHTS


def download(url: str, checksum: str, folder: Path, cure: str) -> Path:
    """Return the file at `url` from `folder`, after fetching it if it is not there or is damaged."""
    import pooch
    from requests import RequestException

    pooch.get_logger().setLevel("WARNING")
    downloader = pooch.HTTPDownloader(timeout=WAIT_SECONDS)
    try:
        return Path(pooch.retrieve(url, checksum, url.rpartition("/")[2], folder, downloader=downloader))
    except RequestException as error:
        raise UserError(f"Cannot download {url}: {type(error).__name__}. {cure}") from None
    except ValueError:
        raise UserError(f"Cannot download {url}: its checksum is wrong. {cure}") from None


def weights(value: str, model: HubModel, setting: str, other: str) -> Path:
    """Return the file that `setting` means: the hub's if its `value` names `model`, or else that folder's."""
    if value != model.name:
        if not (file := Path(value, WEIGHTS).expanduser()).is_file():
            choices = f"{model.name}, {other} or a folder with a {WEIGHTS}"
            raise UserError(f"{setting} must be {choices}, not {value!r}")
        return file
    try:
        if whole := _from_hub(model):
            return whole
        why = "its checksum is wrong"
    except Exception as error:  # the client's errors have another base in each of its major versions
        why = type(error).__name__
    raise UserError(
        f"cannot download {model.repository} ({why}). Without a network, copy its {WEIGHTS} "
        f"into a folder, and give that as {setting}"
    )


def _from_hub(model: HubModel) -> Path | None:
    """Return the cached file if it is whole, or else a new copy if that is."""
    # Otherwise the client tells the hub about this machine's software, even when the file is cached.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
    from huggingface_hub.errors import LocalEntryNotFoundError

    def checked(local: bool) -> Path | None:
        path = hf_hub_download(
            model.repository,
            WEIGHTS,
            revision=model.revision,
            local_files_only=local,
            force_download=not local,
        )
        with open(path, "rb") as file:
            return Path(path) if hashlib.file_digest(file, "sha256").hexdigest() == model.sha256 else None

    with suppress(LocalEntryNotFoundError):
        if cached := checked(local=True):
            return cached
    # This asks once, where the download would go on asking a silent hub for minutes.
    url = hf_hub_url(model.repository, WEIGHTS, revision=model.revision)
    get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    return checked(local=False)
