"""Putting an output in place without destroying any file that sodasr cannot make again."""

import filecmp
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from sodasr_plugin import ranks
from sodasr_plugin.commands.output_plan import OutputPlan, UpscaleTask
from sodasr_plugin.errors import SodaError
from sodasr_plugin.files import compute_content_hash, get_stat_key, lock_directory, make_unique_name, open_atomic_file
from sodasr_plugin.media.manifest import FORMAT_VERSION, STATE_DIRECTORY, ManifestEntry, OutputManifest


def begin_writing(make_plan: Callable[[], OutputPlan], stack: ExitStack | None) -> OutputPlan:
    """Plan on rank 0, which holds the output directory's lock until `stack` closes. Without one, write nothing."""

    def plan_and_lock() -> OutputPlan:
        plan = make_plan()
        if stack is not None and plan.manifest:
            stack.enter_context(lock_directory(plan.out, f"{STATE_DIRECTORY}/lock"))
            if OutputManifest(plan.out).entries != plan.manifest.entries:  # Another run wrote before the lock.
                plan = make_plan()
            _refresh_entries(plan)
        return plan

    return ranks.compute_on_rank_zero(plan_and_lock)


def describe_input(task: UpscaleTask, plan: OutputPlan, method_key: str) -> ManifestEntry:
    """Return `task`'s manifest entry without its output fields. Call it before decoding, in case the input changes."""
    return ManifestEntry(
        output=task.path.relative_to(plan.out).as_posix(),
        output_hash="",
        input=task.file.relative.as_posix(),
        input_stat=task.file.get_stat_key(),
        input_hash=task.file.content_hash,
        settings=plan.options.hash_settings(method_key, plan.network_scale, task.file),
        variant=plan.options.variant,
        input_root=plan.root_hash,
        capture_time=task.file.capture_time,
    )


def _refresh_entries(plan: OutputPlan) -> None:
    """Record the full hashes of version 1 entries, and the new stat keys of copied inputs, to speed up the next run."""
    for task in plan.done if plan.manifest else ():
        assert plan.manifest
        entry = plan.manifest.find_entry(task.path)
        if entry and entry.input_stat != task.file.get_stat_key():
            with suppress(SodaError), task.path.open("rb") as file:
                output_hash = (
                    entry.output_hash if entry.format_version == FORMAT_VERSION else compute_content_hash(file)
                )
                current = describe_input(task, plan, "")
                plan.manifest.add_entry(
                    replace(
                        current,
                        output_hash=output_hash,
                        output_stat=get_stat_key(task.path),
                        settings=entry.settings,
                        variant=entry.variant,
                        signature=entry.signature,
                    )
                )


@contextmanager
def open_output(task: UpscaleTask, plan: OutputPlan, entry: ManifestEntry) -> Iterator[BinaryIO]:
    """Yield a temporary file that becomes `task.path`, after any file there has been preserved."""
    with open_atomic_file(task.path) as file:
        yield file
        file.flush()
        if task.path.exists() and not filecmp.cmp(file.name, task.path, shallow=False):
            _preserve_existing_file(task, plan, entry)
        if plan.manifest:
            output_stat = get_stat_key(Path(file.name))
            plan.manifest.add_entry(replace(entry, output_hash=compute_content_hash(file), output_stat=output_stat))


def _preserve_existing_file(task: UpscaleTask, plan: OutputPlan, new_entry: ManifestEntry) -> None:
    """Only an unedited output of the same input may be deleted."""
    entry = plan.manifest and plan.manifest.find_entry(task.path, trust_stat=False)
    if entry and entry.matches_input(task.file):
        return
    if entry:
        archive = plan.out / STATE_DIRECTORY / "replaced"
        _move_to_unused_name(task.path, (archive / new_entry.output).parent, task.path.stem)
        plan.add_note(f"written again because its input changed; the earlier output is in {archive}", task.path)
        return
    backup = _move_to_unused_name(task.path, task.path.parent, f"{task.path.stem}.backup")
    plan.add_note("a backup of the file that a new output replaced", backup)
    if plan.manifest:  # So that the backup is never taken for an input.
        plan.manifest.add_entry(ManifestEntry(backup.relative_to(plan.out).as_posix(), "", "", "", ""))


def _move_to_unused_name(path: Path, directory: Path, stem: str) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    taken: set[str] = set()
    while os.path.lexists(target := directory / make_unique_name(stem, path.suffix, taken)):
        pass
    return path.rename(target)
