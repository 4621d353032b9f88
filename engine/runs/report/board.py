"""The rows and grids of a run, repeated for TensorBoard."""

from pathlib import Path

import numpy as np

from ganforge.base.errors import UserError


class Board:
    def __init__(self, folder: Path, step: int) -> None:
        """Hides what a killed run logged after the checkpoint at `step`."""
        from torch.utils.tensorboard import SummaryWriter

        try:
            self.writer = SummaryWriter(str(folder), purge_step=step + 1 if step else None, flush_secs=10)
        except UnicodeEncodeError:
            raise UserError(
                f"TensorBoard needs a path that is UTF-8; rename {folder.parent}, then `ganforge resume` it"
            ) from None

    def log(self, row: dict[str, float]) -> None:
        for name in row.keys() - {"step", "weight_hashes"}:
            self.writer.add_scalar(name, row[name], row["step"])

    def draw(self, step: int, grid: np.ndarray) -> None:
        self.writer.add_image("samples", grid, step, dataformats="HWC")

    def close(self) -> None:
        self.writer.close()
