"""A module and its description become one ONNX file (`convert`); running one needs no torch (`session`)."""
