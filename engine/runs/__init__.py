"""The run folder: its checkpoints, logs and report."""
