"""Runs Python on a stand-in for CUDA that computes nothing, so that the GPU path's host code needs no GPU.

    python tests/nullgpu/run.py H100|4090|T4 ARGUMENTS OF PYTHON...

It shows faults of devices, layouts, compiling and capture. It never shows values, races or time.
"""

import argparse
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
UNAVAILABLE = 77  # the exit status that test harnesses read as a skip
CHIPS = {"H100": 90, "4090": 89, "T4": 75}
# The calls that nullgpu.c leaves out go to the first of these stand-ins whose pattern they match.
STAND_INS = {
    "unsafe_handle": "cudnnCreate$|cublasCreate_v2",
    "handle": r"cud(a|nn)\w*Create(?!CTC)|cudnnCreate|cublasLt\w*Create|cudaGraphInstantiate|cuModuleLoad"
    "|cudaGetSymbolAddress|ncclCommInit",
    "zero": "cudaGetDevice$|cuDeviceGet$|cuCtxGetDevice",
    "one": "cu(da)?(GetDevice|DeviceGet)Count|cu(da)?Occupancy",
    "version": "cu(da)?(Driver|Runtime)GetVersion",
    "context": "cuCtxGetCurrent|cuDevicePrimaryCtxRetain",
    "blas": "cublas.*([Gg]emm|gemv|dot|Dot|Matmul$)",
    "ok": "",
}
# These need no device, so the real libraries answer them.
REAL = r"(cudnn|cublasLt|nccl)Get(Version|Property|CudartVersion|ErrorString|LastError|LastErrorString)$"


def _package(name):
    return Path(importlib.util.find_spec(name).origin).parent


def obstacle():
    """Returns why the null GPU cannot be built here, or None."""
    if not (shutil.which("gcc") and shutil.which("nm")):
        return "the null GPU needs gcc and nm"
    if not importlib.util.find_spec("triton") or not (_package("torch").parent / "nvidia/cu13").is_dir():
        return "the null GPU needs Triton and the CUDA 13 wheel of torch"
    return None


def _calls():
    """Returns the name of every function of CUDA's libraries that PyTorch or Triton may call."""
    parts = ("torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc")
    libraries = [_package("torch") / "lib" / f"lib{part}.so" for part in parts]
    wanted = subprocess.check_output(["nm", "-D", "--undefined-only", *libraries], text=True)
    names = set(re.findall(r"U ((?:__cuda|cuda[A-Z]|cu[A-Z]|cudnn|cublas|nccl)\w+)", wanted))
    header = (_package("triton") / "backends/nvidia/include/cuda.h").read_text()
    names |= set(re.findall(r"^CUresult CUDAAPI (cu\w+)", header, re.M))
    names |= {name + "_v2" for name in names if re.match("cu[A-Z]", name)}
    return sorted(name for name in names if not re.match(REAL, name))


def build():
    """Returns a folder that holds libcuda.so.1, which is built once for each source and release of torch."""
    sources = (HERE / "nullgpu.c").read_text() + Path(__file__).read_text()
    key = hashlib.sha256((sources + importlib.metadata.version("torch")).encode()).hexdigest()[:16]
    folder = HERE.parents[1] / "build" / "nullgpu" / key
    if (folder / "libcuda.so.1").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        lines = [f"int nullgpu_{stand_in}(void *);" for stand_in in STAND_INS]
        for name in _calls():
            stand_in = next(each for each, pattern in STAND_INS.items() if re.match(pattern, name))
            lines.append(f"__attribute__((weak)) int {name}(void *a) {{ return nullgpu_{stand_in}(a); }}")
        Path(scratch, "rest.c").write_text("\n".join(lines))
        includes = _package("torch").parent / "nvidia/cu13", _package("triton") / "backends/nvidia"
        flags = ["-w", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *(f"-I{p}/include" for p in includes)]
        subprocess.check_call(["gcc", *flags, HERE / "nullgpu.c", "rest.c", "-o", "built"], cwd=scratch)
        Path(scratch, "built").replace(folder / "libcuda.so.1")
    return folder


def environment(chip):
    """Returns this process's environment, changed so that a child finds that null GPU and no other.

    Its caches are its own, because they hold the winners of races that were never run.
    """
    folder, hidden = build(), ("TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES")
    return {name: value for name, value in os.environ.items() if name not in hidden} | {
        "LD_PRELOAD": str(folder / "libcuda.so.1"),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "NULLGPU_SM": str(CHIPS[chip]),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chip", choices=CHIPS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if why_not := obstacle():
        parser.exit(UNAVAILABLE, why_not + "\n")
    os.execve(sys.executable, [sys.executable, *options.arguments], environment(options.chip))
