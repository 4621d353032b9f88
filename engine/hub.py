"""Pretrained weights: a safetensors file from Hugging Face, kept in its cache, or from a user's folder."""

from pathlib import Path

from ganforge.errors import UserError

WEIGHTS = "model.safetensors"


def download(model: str, option: str) -> Path:
    """`option` is how the user can name a folder instead."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, WEIGHTS))
    except Exception as error:  # the hub's HTTP client has errors of its own
        raise UserError(
            f"cannot download {model} ({type(error).__name__}). Without a network, copy its {WEIGHTS} "
            f"into a folder, and give that as {option}"
        ) from None
