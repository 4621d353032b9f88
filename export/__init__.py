"""A module and its description become one ONNX file (`convert`); running one needs no torch (`session`)."""

import os

# ONNX Runtime reports to Microsoft unless it finds this as it starts. `import ganforge` comes through here.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
