"""How much of the machine this process may use, inside a container too."""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")  # a container sees its own limits here, in the layout of version 2 or 1


def _numbers(*files: str) -> list[int]:
    """Return the integers in these control files, or none if a file is absent or says "max"."""
    with suppress(OSError, ValueError):
        return [int(word) for file in files for word in (CGROUP / file).read_text().split()]
    return []


def cpu_count() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    quota, period = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us") or (0, 1)
    return min(cores, math.ceil(quota / period)) if quota > 0 else cores


def core_count() -> int:
    """Return the usable physical cores, since arithmetic gains nothing from a core's second thread."""
    return min(cpu_count(), psutil.cpu_count(logical=False) or math.inf)  # type: ignore[return-value]


def free_memory() -> int:
    """Return the free bytes. A container's own usage counts the file cache, so ours is subtracted instead."""
    limits = _numbers("memory.max") + _numbers("memory/memory.limit_in_bytes")
    used = psutil.Process().memory_info().rss
    return max(min([psutil.virtual_memory().available, *(limit - used for limit in limits)]), 0)
