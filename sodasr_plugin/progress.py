"""Progress on stderr: a bar on a terminal, and an occasional plain line in a log."""

import sys
from collections.abc import Callable
from typing import Any

from tqdm import tqdm


def print_progress(progress: bool, *lines: str) -> None:
    if progress:
        print(*lines, sep="\n", file=sys.stderr, flush=True)


_LOG_INTERVAL_SECONDS = 30
_BAR_FORMAT = "{l_bar}{bar}| {n:.DIGITSf}/{total:.DIGITSf} {unit} [{elapsed}<{remaining}]"
_LINE_FORMAT = "{desc}: {percentage:.0f}%, {n:.DIGITSf}/{total:.DIGITSf} {unit} [{elapsed}<{remaining}]"


class ProgressBar(tqdm):
    """A tqdm bar. If stderr is not a terminal, it prints a line at the start, every 30 seconds and at the end."""

    def __init__(self, description: str, total: float, unit: str, enabled: bool, initial: float = 0) -> None:
        self.is_terminal = sys.stderr.isatty()
        layout = _BAR_FORMAT if self.is_terminal else _LINE_FORMAT
        super().__init__(
            desc=description,
            total=total,
            unit=unit,
            initial=initial,
            disable=not (enabled and total),
            bar_format=layout.replace("DIGITS", "0" if isinstance(total, int) else "1"),
            mininterval=0.5 if self.is_terminal else _LOG_INTERVAL_SECONDS,
            miniters=0,
            smoothing=0.1,
        )

    def update(self, n: float = 1) -> bool | None:
        """Advance by `n`, but not past `total`."""
        return super().update(min(n, self.total - self.n))

    def begin_part(self, amount: float) -> Callable[[float], Any]:
        """Return a function that sets the completed fraction of the next `amount` units."""
        start = self.n
        return lambda fraction: self.update(max(start + fraction * amount - self.n, 0))

    def display(self, msg: str | None = None, pos: Any = None) -> bool:
        if self.is_terminal:
            return super().display(msg, pos)
        if msg is None:
            print(self, file=sys.stderr, flush=True)
        return False

    def close(self) -> None:
        if not (self.is_terminal or self.disable):
            self.display()
            self.leave = False  # tqdm would append an empty line.
        super().close()


def format_count(count: int, noun: str) -> str:
    """Return, for example, `1 photo` or `1,200 photos`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
