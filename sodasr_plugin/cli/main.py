"""The `sodasr` entry point. It imports torch only after the arguments have been parsed."""

import gc
import io
import os
import sys
from collections.abc import Sequence
from typing import Any

import sodasr_plugin
from sodasr_plugin.cli.arguments import build_parser
from sodasr_plugin.errors import SodaError, format_error, print_error
from sodasr_plugin.script_arguments import build_script_parser

EXIT_SKIPPED = 3
"""Some inputs were skipped, and the rest were written. Status 1 is a failure, and 2 a usage error."""


def _freeze_imported_objects() -> None:
    if "triton" not in sys.modules:  # Its bindings report frozen objects as leaks at exit.
        gc.freeze()


def _import_command(name: str) -> Any:
    """The garbage collector would traverse torch's objects repeatedly during the import, and again at exit."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # On Linux, torch then backs large tensors with huge pages.
    gc.disable()
    try:
        from sodasr_plugin.devices import disable_heap_trimming

        disable_heap_trimming()
        _freeze_imported_objects()  # Torch's, before a command that needs BasicSR imports Triton through it.
        return getattr(sodasr_plugin, name)
    finally:
        _freeze_imported_objects()
        gc.enable()


def _run_command(argv: Sequence[str] | None) -> int:
    commands = build_parser()
    known, rest = commands.parse_known_args(argv)
    args = vars(known)
    command = args.pop("command")
    if command in ("train", "test"):
        build_script_parser(f"sodasr {command}").parse_args(rest)
        from sodasr_plugin.launch import script

        script.run_script(rest, is_train=command == "train")
    elif rest:
        commands.error(f"unrecognized arguments: {' '.join(rest)}")
    else:
        result = _import_command(command)(**args, progress=True)
        print(result.summary(), end="")
        if command in ("enhance", "upscale") and result.skipped:
            return EXIT_SKIPPED
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the terminal cannot show must not fail a finished job.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run_command(argv)
    except (SodaError, OSError) as error:
        print_error(error)
        return 1
    except KeyboardInterrupt:
        return 130
    except (MemoryError, RuntimeError) as error:
        from sodasr_plugin.devices import is_out_of_memory

        if not is_out_of_memory(error):
            raise
        print_error(SodaError(f"out of memory: {format_error(error)}"))
        return 1
