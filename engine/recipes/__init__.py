"""One TOML file a recipe. `ganforge.config.recipe` reads them."""
