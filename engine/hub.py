"""Pretrained weights: a safetensors file from Hugging Face, kept in its cache, or from a user's folder."""

from pathlib import Path

from ganforge.errors import UserError

WEIGHTS = "model.safetensors"


def weights(value: str, name: str, model: str, setting: str, other: str) -> Path:
    """The file that `setting` means: the hub's `model` if its `value` is `name`, or else that folder's."""
    if value != name:
        if not (file := Path(value, WEIGHTS).expanduser()).is_file():
            raise UserError(f"{setting} must be {name}, {other} or a folder with a {WEIGHTS}, not {value!r}")
        return file
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, WEIGHTS))
    except Exception as error:  # the hub's HTTP client has errors of its own
        raise UserError(
            f"cannot download {model} ({type(error).__name__}). Without a network, copy its {WEIGHTS} "
            f"into a folder, and give that as {setting}"
        ) from None
