"""Errors that the user can correct, and helpers for their messages."""

import difflib
import importlib
import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

LOG = logging.getLogger("basicsr")
"""The log of the current run. Outside one, warnings go to standard error."""


class SodaError(Exception):
    """Names the invalid file or option, one line per problem. The command line prints it without a traceback."""


class NoUsableImagesError(SodaError):
    """No input image can be used."""


class WriteError(SodaError):
    """A file cannot be written, so later ones probably cannot be either."""


class MissingDependencyError(SodaError):
    """An optional dependency is not installed."""


class DivergenceError(SodaError):
    """Training produced an unusable network, which was not saved."""


class RunInterrupted(SystemExit):
    """A signal stopped a run after its state was saved. The exit status is 128 + the signal number."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)


def format_error(error: BaseException) -> str:
    """Return the first line of `error`, at most 200 characters."""
    return (getattr(error, "strerror", None) or str(error).strip() or type(error).__name__).splitlines()[0][:200]


def suggest_name(name: str, valid: Iterable[str]) -> str:
    """Return `; did you mean 'x'?` for the valid name nearest to `name`, or an empty string."""
    names = {candidate.lower(): candidate for candidate in valid}
    nearest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.4)
    return f"; did you mean '{names[nearest[0]]}'?" if nearest else ""


def import_optional_module(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an error that names the `extra` which installs it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise MissingDependencyError(
            f"this needs {module}; in sodasr's directory, run: pip install '.[{extra}]'"
        ) from None


class ErrorCollector:
    """Collects the `SodaError`s of independent checks, and raises them as one when its `with` block ends."""

    def __init__(self) -> None:
        self._messages: list[str] = []

    def __enter__(self) -> ErrorCollector:
        return self

    def __exit__(self, exception_type: type | None, *_: object) -> None:
        if self._messages and exception_type is None:
            raise SodaError("\n".join(dict.fromkeys(self._messages)))

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        try:
            yield
        except SodaError as error:
            self._messages += str(error).splitlines()


def print_error(error: Exception) -> None:
    """Print one `error:` line per problem to stderr."""
    for line in str(error).splitlines():
        print(f"error: {line}", file=sys.stderr)
