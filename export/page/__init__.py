"""An ONNX model as one web page, which runs it in the browser. The scripts here are its program."""

import base64
import html
import json
import re
from importlib.resources import files
from pathlib import Path
from string import Template

VERSION = "1.31.1"  # of onnxruntime-web
CDN = f"https://cdn.jsdelivr.net/npm/onnxruntime-web@{VERSION}/dist/"
RUNTIME = {
    "ort.wasm.bundle.min.mjs": "sha384-6BIdAwCg9wGA2hDYLN3zCVAyr+OTK4s2qFUOqXyyOMHOmbTE+W9CyVIpApOKhHN8",
    "ort-wasm-simd-threaded.wasm": "sha384-bQJgW/bZhNOlc9KU45Zu0dyd0EFfNpkOZjfHyH/90dkZQSBBGkFTsAJaabSyYA4Z",
}
SCRIPTS = ("generator.js", "pictures.js", "writing.js", "models.js", "app.js")  # each after those it imports


def _embedded(data: bytes) -> dict[str, str]:
    return {"url": "data:application/octet-stream;base64," + base64.b64encode(data).decode()}


def page(model: bytes, name: str, runtime: Path | None = None) -> bytes:
    """Return the page. `runtime` is onnxruntime-web's `dist` folder, to embed; else the page fetches it."""
    parts = [
        _embedded((runtime / file).read_bytes()) if runtime else {"url": CDN + file, "integrity": digest}
        for file, digest in RUNTIME.items()
    ]
    here = files(__name__)
    modules = "".join(here.joinpath(each).read_text("utf-8") for each in SCRIPTS)
    return Template(here.joinpath("page.html").read_text("utf-8")).substitute(
        name=html.escape(name),
        allowed="" if runtime else CDN,
        style=here.joinpath("app.css").read_text("utf-8"),
        script=re.sub(r"^import .*\n|^export ", "", modules, flags=re.MULTILINE),
        runtime=json.dumps(parts),
        model=json.dumps(_embedded(model)),
    ).encode(errors="backslashreplace")  # fmt: skip
