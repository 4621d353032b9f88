"""`train` and `resume`, from the settings down to the loop. Read `start`, `rank`, `loop`, then `stepper`."""
