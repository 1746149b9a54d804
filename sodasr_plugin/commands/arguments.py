"""Validation of the arguments that the commands share."""

import os
from pathlib import Path
from typing import Any

from sodasr_plugin.devices import Device, DeviceSelection, select_device
from sodasr_plugin.errors import SodaError
from sodasr_plugin.schema import parse_value


def validate_flag(kind: Any, value: Any, flag: str) -> Any:
    """Return `value` converted to the type `kind`, or raise an error that names `flag`."""
    return parse_value(kind, value, flag)


def select_requested_device(device: Device) -> DeviceSelection:
    return select_device(validate_flag(Device, device, "--device"))


def check_output_directory(out: Path) -> None:
    """Raise `SodaError`, before any long work, if `out` cannot be written as a directory."""
    nearest = next(directory for directory in (out, *out.parents) if directory.exists())
    if not nearest.is_dir():
        raise SodaError(f"-o must name a directory, and {nearest} is a file")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise SodaError(f"cannot write to {nearest}: permission denied")
