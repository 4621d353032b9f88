"""Shows a run: `report.html`, and TensorBoard on request."""
