"""How a step runs: precision, kernels, compilation and graph capture."""
