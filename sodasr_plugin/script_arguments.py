"""The arguments of BasicSR's scripts. This module imports nothing slow, so that `--help` is immediate."""

import argparse
from pathlib import Path


def build_script_parser(prog: str | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog)
    parser.add_argument("-opt", required=True, type=Path, metavar="FILE", help="the options file")
    parser.add_argument("--launcher", choices=["none", "pytorch", "slurm"], default="none", help="torchrun needs none")
    parser.add_argument("--auto_resume", "--auto-resume", action="store_true", help="continue from the latest state")
    parser.add_argument(
        "--arch",
        type=Path,
        metavar="FILE.py",
        help="a Python file that registers your own network, loss or degradation",
    )
    parser.add_argument("--debug", action="store_true", help="log, save and validate every few steps")
    parser.add_argument("--local_rank", "--local-rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument(
        "--force_yml", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="override options"
    )
    return parser
