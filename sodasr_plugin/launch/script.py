"""Replaces the setup functions of BasicSR's `train.py` that break resuming, for SODAModel's runs only.

The training loop stays BasicSR's. The script calls `parse_options` first, which detects a SODAModel run and replaces
the helpers that are called next. A script run as `__main__` has its own globals, reachable only through its frame.
"""

import argparse
import atexit
import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any

import basicsr.test
import basicsr.train
import basicsr.utils.logger
import basicsr.utils.options
from basicsr.models import build_model
from basicsr.utils import MessageLogger, check_resume, get_root_logger, make_exp_dirs
from basicsr.utils.registry import MODEL_REGISTRY

from sodasr_plugin import distributed
from sodasr_plugin.devices import disable_heap_trimming
from sodasr_plugin.errors import SodaError, format_error, print_error
from sodasr_plugin.files import write_atomically
from sodasr_plugin.launch.loaders import build_loaders
from sodasr_plugin.launch.prepare import is_soda_config, prepare_options
from sodasr_plugin.networks.arch_loader import load_extension_file
from sodasr_plugin.networks.checkpoint import load_file
from sodasr_plugin.options_file import dump_options, parse_override, read_options, set_option
from sodasr_plugin.schema import parse_value
from sodasr_plugin.script_arguments import build_script_parser
from sodasr_plugin.soda.model import SODAModel
from sodasr_plugin.training.monitor import SIGNALS
from sodasr_plugin.training.options import RunOptions
from sodasr_plugin.training.options_io import read_run_options
from sodasr_plugin.training.resources import RunResources
from sodasr_plugin.training.state import find_latest_state, read_state

_stock_parse_options = basicsr.utils.options.parse_options
_cleanup_stack = ExitStack()
"""Restores what the current run has replaced."""


def install() -> None:
    for module in (basicsr.utils.options, sys.modules["basicsr.train"], sys.modules["basicsr.test"]):
        vars(module)["parse_options"] = _parse_options
    atexit.register(_cleanup_stack.close)


def run_script(arguments: list[str], is_train: bool) -> None:
    """Run BasicSR's training or test script in this process, with the plugin's options reader for any model."""
    _run_pipeline(is_train, lambda script: _start_run(script, arguments, is_train))


def run_training_script(options: dict[str, Any], file: Path, resources: RunResources, resume: bool) -> SODAModel:
    """Run BasicSR's training script on `options`, which were written to `file`. Returns the trained model."""
    runs: list[_TrainingRun] = []

    def start_run(script: dict[str, Any]) -> tuple[dict[str, Any], argparse.Namespace]:
        options_yaml, opt = dump_options(options), prepare_options(options, True, "none", resume)
        runs.append(_TrainingRun(script, opt, options_yaml, resources))
        return opt, argparse.Namespace(opt=file)

    _run_pipeline(True, start_run)
    return runs[0].model


def _run_pipeline(is_train: bool, start: Callable[[dict[str, Any]], tuple[dict[str, Any], argparse.Namespace]]) -> None:
    script = sys.modules["basicsr.train" if is_train else "basicsr.test"]
    pipeline = script.train_pipeline if is_train else script.test_pipeline
    _cleanup_stack.close()
    with _cleanup_stack:
        _replace_globals(vars(script), parse_options=lambda *_, **__: start(vars(script)))
        pipeline(str(Path.cwd()))


def _parse_options(root_path: str, is_train: bool = True) -> tuple[dict[str, Any], argparse.Namespace]:
    _cleanup_stack.close()
    finder = argparse.ArgumentParser(add_help=False)
    finder.add_argument("-opt", nargs="?", type=Path)
    path = finder.parse_known_args()[0].opt
    if path is None or not _is_soda_options_file(path):
        return _stock_parse_options(root_path, is_train)
    _replace_globals(vars(sys), excepthook=partial(_print_exception, sys.excepthook))
    return _start_run(sys._getframe(1).f_globals, sys.argv[1:], is_train)


def _is_soda_options_file(path: Path) -> bool:
    try:
        options = read_options(path)
        misspelt = (
            str(options.get("model_type")).lower().startswith("sodam") and options["model_type"] not in MODEL_REGISTRY
        )
        return misspelt or is_soda_config(options)
    except SodaError:  # Report an invalid SODAModel file; leave any other to BasicSR.
        return path.is_file() and b"SODAModel" in path.read_bytes()


def _start_run(
    script: dict[str, Any], arguments: list[str], is_train: bool
) -> tuple[dict[str, Any], argparse.Namespace]:
    args = build_script_parser().parse_args(arguments)
    disable_heap_trimming()
    options = read_run_options(args.opt)
    for entry in args.force_yml:
        set_option(options, *parse_override(entry))
    if args.debug:
        options["name"] = f"debug_{options.get('name')}"
        for key, value in (("logger.print_freq", 1), ("logger.save_checkpoint_freq", 8), ("val.val_freq", 8)):
            set_option(options, key, value)
    if args.arch:
        load_extension_file(args.arch.expanduser().absolute())
        options |= {"arch": str(args.arch)} if is_soda_config(options) else {}
    options_yaml = dump_options(options)
    opt = prepare_options(options, is_train, args.launcher, args.auto_resume)
    if is_train and is_soda_config(opt):
        _TrainingRun(script, opt, options_yaml, RunResources(parse_value(RunOptions, opt)))
    else:
        _replace_common_helpers(script, opt)
        _replace_globals(script, load_resume_state=_load_stock_state)
    return opt, args


def _replace_common_helpers(script: dict[str, Any], opt: dict[str, Any]) -> None:
    _replace_globals(script, make_exp_dirs=_make_directories, get_root_logger=partial(_create_run_logger, opt))


def _find_resume_state(opt: dict[str, Any]) -> Path | None:
    latest = find_latest_state(Path(opt["path"]["training_states"])) if opt["auto_resume"] else None
    path = latest or opt["path"].get("resume_state")
    return Path(path) if path else None


def _load_stock_state(opt: dict[str, Any]) -> dict[str, Any] | None:
    """Load the state of one of BasicSR's own models. Its own function requires CUDA."""
    if not (path := _find_resume_state(opt)):
        return None
    state, opt["path"]["resume_state"] = load_file(path), str(path)
    check_resume(opt, state["iter"])
    return state


class _TrainingRun:
    """Replaces the script's helpers for one training run of SODAModel."""

    model: SODAModel

    def __init__(
        self, script: dict[str, Any], opt: dict[str, Any], options_yaml: bytes, resources: RunResources
    ) -> None:
        self.root_path, self.options_yaml, self.resources, self.completed_iterations = (
            opt["root_path"],
            options_yaml,
            resources,
            0,
        )
        _replace_common_helpers(script, opt)
        _replace_globals(
            script,
            load_resume_state=self.load_state,
            copy_opt_file=self.copy_options_file,
            build_model=self.build_soda_model,
        )
        _replace_globals(script, create_train_val_dataloader=self.create_loaders, MessageLogger=_LearningRateLogger)
        for name in ("CPUPrefetcher", "CUDAPrefetcher"):
            _replace_globals(script, **{name: partial(_defer_signals, script.get(name))})

    def build_soda_model(self, opt: dict[str, Any]) -> SODAModel:
        self.model = build_model(opt | {"resources": self.resources})
        _cleanup_stack.callback(self.model.thread_controller.restore_thread_count)
        return self.model

    def load_state(self, opt: dict[str, Any]) -> dict[str, Any] | None:
        """BasicSR's version requires CUDA, searches the wrong directory, and replaces the source with the student."""
        opt["root_path"] = self.root_path  # The script has just set it to BasicSR's own directory.

        # Other nodes may not share the disk of rank 0.
        state = distributed.broadcast_from_rank_zero(
            lambda: read_state(path) if (path := _find_resume_state(opt)) else None
        )
        if state:
            self.completed_iterations, opt["manual_seed"] = state["iter"], state["seed"]
            self.resources.stored_analysis = state["analysis"]
            self.resources.completed_iterations = state["iter"]
            if self.completed_iterations > opt["train"]["total_iter"]:
                raise SodaError(
                    f"train.total_iter: the run to resume has already completed {self.completed_iterations} iterations"
                )
        return state

    def copy_options_file(self, path: Path, directory: str) -> None:
        """BasicSR's version drops overrides, depends on the locale, and fails on its own earlier copy."""
        copy = Path(directory, path.name)
        if distributed.is_rank_zero() and copy.resolve() != path.resolve():
            write_atomically(copy, self.options_yaml)

    def create_loaders(self, opt: dict[str, Any], _: logging.Logger) -> tuple:
        """BasicSR's loaders end early on few images, repeat random numbers, and cannot resume within an epoch."""
        return *build_loaders(opt, self.resources, self.completed_iterations), 0, opt["train"]["total_iter"]


class _LearningRateLogger(MessageLogger):
    """Also writes the learning rate to TensorBoard."""

    def __call__(self, log_vars: dict[str, Any]) -> None:
        if self.tb_logger:
            self.tb_logger.add_scalar("lr", log_vars["lrs"][0], log_vars["iter"])
        super().__call__(log_vars)


def _defer_signals(prefetcher: Any, *args: Any) -> Any:
    """Start deferring signals. The script creates its prefetcher just before the first iteration."""
    made = prefetcher(*args)
    SIGNALS.defer_signals()
    _cleanup_stack.callback(SIGNALS.release_signals)
    return made


def _make_directories(opt: dict[str, Any]) -> None:
    try:
        make_exp_dirs(opt)
    except OSError as error:
        raise SodaError(f"cannot write to {error.filename}: {format_error(error)}") from None


def _create_run_logger(opt: dict[str, Any], **arguments: Any) -> logging.Logger:
    """BasicSR configures its logger once per process, so a second run would write to the first run's log."""
    _close_logger()
    _cleanup_stack.callback(_close_logger)
    logger = get_root_logger(**arguments)
    for handler in logger.handlers[1:]:  # Log non-UTF-8 paths without a traceback.
        handler.stream.reconfigure(errors="backslashreplace")  # type: ignore[attr-defined]
    if (opt.get("logger") or {}).get("console", "log") != "log":
        logger.handlers[0].setLevel(logging.WARNING)
    return logger


def _close_logger() -> None:
    logger = logging.getLogger("basicsr")
    for handler in logger.handlers[:]:
        logger.removeHandler(handler)
        handler.close()
    logger.setLevel(logging.NOTSET)
    basicsr.utils.logger.initialized_logger.pop("basicsr", None)


def _replace_globals(namespace: dict[str, Any], **replacements: Any) -> None:
    for name in replacements.keys() & namespace.keys():
        _cleanup_stack.callback(namespace.__setitem__, name, namespace[name])
        namespace[name] = replacements[name]


def _print_exception(default: Any, kind: type, error: BaseException, traceback: TracebackType | None) -> None:
    if isinstance(error, SodaError):
        print_error(error)
    else:
        default(kind, error, traceback)
