"""A rank that `--gpus` has started. Rank 0 tells it everything."""

import os
import sys

from ganforge.base.errors import UserError
from ganforge.base.terminal import say
from ganforge.runtime.launch import meeting
from ganforge.runtime.ranks import RankLost, Ranks
from ganforge.training.rank import follow


def main(file: str, rank: int, size: int, parent: int) -> int:
    ranks = Ranks(rank, size, rank, size, broken=lambda: os.getppid() != parent)
    try:
        with meeting(ranks, file):
            follow(ranks)
    except (RankLost, KeyboardInterrupt):  # rank 0 says so
        return 2
    except (UserError, OSError) as error:
        say(f"Error on rank {rank}: {error}")
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], *map(int, sys.argv[2:])))
