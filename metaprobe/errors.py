"""The exception that means "fix your input", and its milder kin."""

from collections.abc import Iterable


class TooLittleData(Exception):
    """A check cannot run on these items. In a study, the message becomes the reason why the check is untested."""


class MissingAbility(TooLittleData):
    """The model cannot do a study's task, so its checks are untested. The message says which ability is missing."""


class InputError(ValueError):
    """A user's mistake. The command line prints the message alone and exits 2."""


def first_line(error: Exception) -> str:
    """The start of another library's message, to quote in one of ours."""
    return str(error).strip().partition("\n")[0][:300]


class FingerprintWarning(UserWarning):
    """A probe, direction or monitor meets a model that differs a little from its own, or cannot be checked."""


class ScopeWarning(UserWarning):
    """A monitor scored inputs unlike those that it was fitted on, so those scores are not calibrated."""


class Caution(str):
    """A note that says why a number may mislead. Reports show it as a warning, and any other note as a note."""


def cautions(notes: Iterable[str]) -> list[str]:
    """The `notes` that are warnings."""
    return [str(note) for note in notes if isinstance(note, Caution)]


def remarks(notes: Iterable[str]) -> list[str]:
    """The `notes` that only inform."""
    return [note for note in notes if not isinstance(note, Caution)]
