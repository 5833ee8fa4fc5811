"""Acting on a signal, with no oracle."""
