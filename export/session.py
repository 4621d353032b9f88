"""Runs an exported file with ONNX Runtime."""

import io
import os
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from ganforge.export.description import CHECKSUM, FORMAT, OnnxError, is_intact
from ganforge.export.driver import sees_gpu

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
TYPES = {"tensor(float)": np.float32, "tensor(uint8)": np.uint8, "tensor(int64)": np.int64}
NO_CUDA = "CUDA needs onnxruntime-gpu, its CUDA and cuDNN, and a GPU; use --device cpu"
MAX_BYTES = 2**31  # protobuf's limit

if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":  # it is not read by Windows' own builds, nor once started
    onnxruntime.disable_telemetry_events()


def has_gpu() -> bool:
    """Ask the driver too: onnxruntime-gpu lists its provider on any machine, and takes seconds to load it."""
    return PROVIDERS["cuda"] in onnxruntime.get_available_providers() and sees_gpu()


class Session:
    """Call it with the file's inputs, in order, to get its output.

    With no `device` it takes CUDA if that works, and `passed_over` says why a GPU did not.
    """

    def __init__(self, model: Path | bytes, device: str | None = None, threads: int = 0) -> None:
        kind, _, index = (device or "cpu").partition(":")
        if kind not in PROVIDERS or not (index or "0").isdecimal():
            raise OnnxError(f"unknown device {device!r}; use cpu or cuda")
        if isinstance(model, Path):  # ONNX Runtime itself opens only paths that are UTF-8
            if model.stat().st_size > MAX_BYTES:
                raise OnnxError("it is over 2 GiB, which no ONNX file is")
            model = model.read_bytes()
        self.passed_over = ""
        if device is None and has_gpu():
            try:
                self._open(model, "cuda", 0, threads)
                return
            except OnnxError as error:
                self.passed_over = str(error)
        elif kind == "cuda" and not has_gpu():
            raise OnnxError(NO_CUDA)
        self._open(model, kind, int(index or 0), threads)

    def _open(self, model: bytes, kind: str, index: int, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # failures arrive as exceptions
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")  # PNG encoders need the cores
        self.provider = PROVIDERS[kind]
        self._device = (kind, index)
        settings: dict[str, Any] = {}
        if kind == "cuda":
            with redirect_stdout(io.StringIO()):
                onnxruntime.preload_dlls()  # NVIDIA's wheels are not on the loader's path
            settings = {"device_id": index, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
        try:
            self._session = session = onnxruntime.InferenceSession(
                model, options, [(self.provider, settings)], enable_fallback=0
            )
            self.metadata: dict[str, str] = session.get_modelmeta().custom_metadata_map
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise OnnxError(f"ONNX Runtime cannot open it on {kind}: {error}") from error
        if self.provider not in session.get_providers():  # it falls back to the CPU without a word
            raise OnnxError(NO_CUDA)
        if self.metadata.get("ganforge_format") != str(FORMAT):
            raise OnnxError("it was not exported by ganforge, or by a newer one; export the run again")
        inputs, output = session.get_inputs(), session.get_outputs()[0]
        if any(not x.shape or isinstance(x.shape[0], int) for x in inputs):
            raise OnnxError("its batch size has been fixed; use the file as it was exported")
        if CHECKSUM in self.metadata and not is_intact(model, self.metadata[CHECKSUM]):
            raise OnnxError(
                "it was damaged or edited after its export; export the run again. "
                f"To run a file that you changed on purpose, remove {CHECKSUM} from its metadata"
            )
        self.inputs: dict[str, list[int]] = {x.name: x.shape[1:] for x in inputs}
        self.output_shape: list[int] = output.shape[1:]  # both without the batch
        self._output = output.name
        if kind == "cuda":  # cuDNN loads most of itself only when it is first used
            shapes = ([n if isinstance(n, int) else 1 for n in x.shape] for x in inputs)
            try:
                self(*map(np.zeros, shapes, (TYPES[x.type] for x in inputs)))
            except OnnxError as error:
                raise OnnxError(f"it fails on CUDA ({error}); use --device cpu") from error

    def __call__(self, *inputs: np.ndarray) -> np.ndarray:
        """Return the output. Each call has a binding of its own, so threads may share a session."""
        binding = self._session.io_binding()
        arrays = list(map(np.ascontiguousarray, inputs))  # the binding holds only their addresses
        try:
            for name, values in zip(self.inputs, arrays, strict=True):
                binding.bind_cpu_input(name, values)
            binding.bind_output(self._output, *self._device)
            self._session.run_with_iobinding(binding)
        except RuntimeError as error:
            raise OnnxError(f"ONNX Runtime stopped: {error}") from error
        return binding.copy_outputs_to_cpu()[0]
