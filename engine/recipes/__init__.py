"""One TOML file a recipe. `ganforge.recipe` reads them."""
