"""The one exception that means "fix your input"."""


class InputError(ValueError):
    """A user's mistake. The command line prints the message alone and exits 2."""
