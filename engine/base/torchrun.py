"""Where torchrun has put this process. It needs no torch, so the command line can ask."""

import os


def torchrun_place() -> tuple[int, int, int, int] | None:
    """Return the rank, world size, local rank and local world size, or None outside torchrun."""
    try:
        rank, size, local_rank, local_size = (
            int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        )
    except KeyError:
        return None
    return rank, size, local_rank, local_size
