"""The only code that hooks or runs a model."""
