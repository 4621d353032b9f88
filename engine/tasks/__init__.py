"""Each task is one step function and the state that it changes."""
