"""Settings, their rules and migrations, recipes, and the table of tasks. No torch."""
