"""The part of a video that `--start` and `--duration` select."""

import math
from typing import NamedTuple

from sodasr_plugin.errors import SodaError


class TimeRange(NamedTuple):
    """In seconds from the start of the file."""

    start: float = 0
    duration: float | None = None

    @classmethod
    def from_flags(cls, start: float | str | None, duration: float | str | None) -> TimeRange:
        time_range = cls(
            _parse_seconds(start or 0, "--start"), None if duration is None else _parse_seconds(duration, "--duration")
        )
        if time_range.duration == 0:
            raise SodaError("--duration: it must be greater than 0")
        return time_range


def _parse_seconds(value: float | str, flag: str) -> float:
    try:
        parts = [float(part) for part in str(value).split(":")]
    except ValueError:
        parts = []
    if not (1 <= len(parts) <= 3 and all(0 <= part < math.inf for part in parts)):
        raise SodaError(f"{flag}: expected seconds or [HH:]MM:SS, not {value!r}")
    return sum(part * 60**index for index, part in enumerate(reversed(parts)))
