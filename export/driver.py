"""Whether this machine has an NVIDIA GPU, found without the seconds that importing a framework takes."""

import ctypes
import sys


def sees_gpu() -> bool:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return driver.cuInit(0) == 0
