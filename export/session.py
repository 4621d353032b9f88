"""Runs an exported file with ONNX Runtime."""

from pathlib import Path

import numpy as np
import onnxruntime

from ganforge.export.description import FORMAT, OnnxError


class Session:
    """Call it with the file's inputs, in order, to get its output."""

    def __init__(self, model: Path | bytes, device: str | None = None) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # failures arrive as exceptions
        kind, _, index = (device or "cpu").partition(":")
        providers = {
            "cpu": ("CPUExecutionProvider", {}),
            "cuda": ("CUDAExecutionProvider", {"device_id": index or "0", "use_tf32": "0"}),
        }
        if kind not in providers:
            raise OnnxError(f"unknown device {device!r}; use cpu or cuda")
        self.provider, _ = providers[kind]
        absent = OnnxError("CUDA needs onnxruntime-gpu, its CUDA and cuDNN, and a GPU; use --device cpu")
        if self.provider not in onnxruntime.get_available_providers():
            raise absent
        if kind == "cuda":
            onnxruntime.preload_dlls()  # NVIDIA's wheels are not on the loader's path
        try:
            self._session = onnxruntime.InferenceSession(model, options, [providers[kind]], enable_fallback=0)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise OnnxError(f"ONNX Runtime cannot open it on {kind}: {error}") from error
        if self.provider not in self._session.get_providers():  # it falls back to the CPU without a word
            raise absent
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        if self.metadata.get("ganforge_format") != str(FORMAT):
            raise OnnxError("it was not exported by ganforge, or by a newer one; export the run again")
        self.inputs: dict[str, list[int]] = {x.name: x.shape[1:] for x in self._session.get_inputs()}
        self.output_shape: list[int] = self._session.get_outputs()[0].shape[1:]  # both without the batch

    def __call__(self, *inputs: np.ndarray) -> np.ndarray:
        return self._session.run(None, dict(zip(self.inputs, inputs, strict=True)))[0]
