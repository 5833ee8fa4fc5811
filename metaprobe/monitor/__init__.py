"""Acting on a signal while the model writes, with no labels."""
