"""Signals of error that need no activations."""
