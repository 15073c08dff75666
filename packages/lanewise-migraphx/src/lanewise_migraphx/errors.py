"""What can go wrong, and the wording that the messages share."""

from collections.abc import Iterable


class Error(Exception):
    """The base of every error that this package raises on purpose."""


class InputError(Error, ValueError):
    """The model, a shape, an input or a setting cannot be used."""


class RandomModelError(InputError):
    """The model's outputs differ from run to run, so they cannot be checked."""


class ProviderError(Error, RuntimeError):
    """The provider is missing, took none of the graph, or could not compile or run it."""


class StoreError(Error, OSError):
    """The store cannot be written, or has a format that this release does not know."""


class SessionWarning(UserWarning):
    """The session works, but there is something about it that its user should know."""


def listing(names: Iterable[object], most: int = 12) -> str:
    """Quoted names for a message, cut short where there are many."""
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return (", ".join(quoted[:most]) or "none") + more


def printable(text: str) -> str:
    """Names in a model are anybody's text, and must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
