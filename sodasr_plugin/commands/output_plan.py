"""The output path of each input, and whether that output is current. Planning writes nothing."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from sodasr_plugin.commands.output_options import (
    ANIMATION_EXTENSIONS,
    OutputOptions,
    OutputSpec,
    get_canonical_extension,
    hash_text,
    is_file_output,
)
from sodasr_plugin.errors import SodaError
from sodasr_plugin.files import make_unique_name
from sodasr_plugin.media.index import ImageIndex
from sodasr_plugin.media.manifest import ManifestEntry, OutputManifest
from sodasr_plugin.media.reader import ImageFile
from sodasr_plugin.media.signature import compute_signature, is_edit_of_same_photo
from sodasr_plugin.progress import ProgressBar

_OVERWRITE_HINT = "choose another path for -o, or pass --overwrite"
_MAX_LISTED_PATHS = 50


class UpscaleTask(NamedTuple):
    file: ImageFile
    path: Path
    extension: str
    size: tuple[int, int]

    @property
    def is_animation(self) -> bool:
        return self.file.is_animation and self.extension in ANIMATION_EXTENSIONS


@dataclass
class OutputPlan:
    """The outputs of one command: a directory with a manifest, or one file."""

    root: Path
    out: Path
    options: OutputOptions
    network_scale: int
    manifest: OutputManifest | None
    pending: list[UpscaleTask] = field(default_factory=list)
    done: list[UpscaleTask] = field(default_factory=list)
    retained: list[UpscaleTask] = field(default_factory=list)
    """Out of date, but not replaced because the output has been edited."""
    skipped: list[str] = field(default_factory=list)
    notes: dict[str, list[Path]] = field(default_factory=dict)
    """The files to which each note applies."""

    @property
    def root_hash(self) -> str:
        return hash_text(str(self.root if self.root.is_dir() else self.root.parent))

    def add_note(self, text: str, path: Path) -> None:
        self.notes.setdefault(text, []).append(path)

    def format_notes(self) -> list[str]:
        lines = []
        for text, paths in sorted(self.notes.items()):
            names = [str(path) for path in sorted(set(paths))]
            remainder = f" and {len(names) - _MAX_LISTED_PATHS:,} more" if len(names) > _MAX_LISTED_PATHS else ""
            lines.append(f"{', '.join(names[:_MAX_LISTED_PATHS])}{remainder}: {text}")
        return lines

    def format_video_notes(self) -> list[str]:
        """Return the notes on pending videos, to print before their long run."""
        paths = {task.file.path for task in self.pending if task.file.video}
        return [f"Note: {path}: {text}" for text, noted in self.notes.items() for path in noted if path in paths]

    def count_frames(self, task: UpscaleTask) -> int:
        if task.file.video:
            return task.file.video.estimate_frame_count(self.options.time_range)
        return task.file.frame_count if task.is_animation else 1


def plan_outputs(
    index: ImageIndex,
    out: Path,
    options: OutputOptions,
    network_scale: int,
    list_method_keys: Callable[[ImageFile], Iterable[str]],
    overwrite: bool,
    progress: bool = False,
) -> OutputPlan:
    """`list_method_keys` identifies each network and method that may have produced a file's output.

    Raises:
        SodaError: If an output would replace an input or, without `overwrite`, a file from other settings.
    """
    manifest = None if is_file_output(out) else OutputManifest(out)
    plan = OutputPlan(index.root, out, options, network_scale, manifest, skipped=list(index.skipped))
    extension = None if manifest else get_canonical_extension(out)
    if extension and len(index.files) > 1:
        raise SodaError(f"-o names one file, and {index.root} holds {len(index.files):,} photos; name a directory")
    if extension and options.format not in (None, extension):
        raise SodaError(f"--format {options.format} contradicts -o {out.name}")
    specs = {}
    for file in index.files:
        try:
            specs[file] = options.select_spec(file, network_scale, extension)
        except SodaError as error:
            plan.skipped.append(str(error))
    if not specs:
        raise ImageIndex(index.root, skipped=plan.skipped).create_empty_error()
    paths = _assign_output_paths(specs, manifest, progress) if manifest else dict.fromkeys(specs, out)
    inputs = {_get_file_identity(path) for path in index.inputs if path.exists()}
    for file, spec in specs.items():
        task = UpscaleTask(file, paths[file], *spec)
        if task.path.exists() and _get_file_identity(task.path) in inputs:
            raise SodaError(f"{task.path} is one of the inputs; choose another path for -o")
        if task.path.is_dir():
            raise SodaError(f"{task.path} is a directory; choose another path for -o")
        if overwrite or not task.path.exists():
            plan.pending.append(task)
        else:
            settings = [options.hash_settings(key, network_scale, file) for key in list_method_keys(file)]
            _classify_existing_output(task, settings, plan)
        _report_format_changes(task, plan)
    _report_unused_files(index, plan, set(paths.values()))
    return plan


def _get_file_identity(path: Path) -> object:
    """Return a value that is equal for every name of one file."""
    status = path.stat()
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()


def _classify_existing_output(task: UpscaleTask, accepted_settings: list[str], plan: OutputPlan) -> None:
    latest = plan.manifest and plan.manifest.get_latest_entry(task.path)
    if not (plan.manifest and latest):
        raise SodaError(f"{task.path} exists already; {_OVERWRITE_HINT}")
    unedited = plan.manifest.find_entry(task.path)
    entry = unedited or latest
    has_same_settings = entry.settings in accepted_settings and entry.variant in (None, plan.options.variant)
    is_first_frame_only = task.is_animation and entry.format_version == 1
    is_current = has_same_settings and entry.matches_input(task.file) and not is_first_frame_only
    if unedited and not has_same_settings:
        raise SodaError(f"{task.path} exists already, made with another network or other settings; {_OVERWRITE_HINT}")
    if unedited or is_current:
        (plan.done if is_current else plan.pending).append(task)
    else:
        plan.retained.append(task)
        plan.skipped.append(
            f"{task.file.path}: its output {task.path} is out of date, but was kept because it has been edited; "
            "--overwrite renames it and writes a new one"
        )
    if is_current and not unedited:
        plan.add_note("edited since it was written, and kept", task.path)


def _report_format_changes(task: UpscaleTask, plan: OutputPlan) -> None:
    file, video = task.file, task.file.video
    if not video:
        if file.page_count > 1 and not task.is_animation:
            plan.add_note(f"only the first of {file.page_count} pages or frames was used", file.path)
        return
    if task.size != plan.options.size.compute_size(file.size, plan.network_scale, float(video.pixel_aspect)):
        plan.add_note(f"the output size was rounded to even numbers, {task.size[1]}x{task.size[0]}", file.path)
    if video.has_alpha:
        plan.add_note("the video's alpha channel is left out", file.path)
    if video.bit_depth > 10:
        plan.add_note(f"the output has 10 bits per sample, and the input {video.bit_depth}", file.path)
    from sodasr_plugin.media.video_muxer import list_stream_changes

    for change in list_stream_changes(file.path, f".{task.extension}"):
        plan.add_note(f"{change} in the .{task.extension} output", file.path)


def _report_unused_files(index: ImageIndex, plan: OutputPlan, assigned_paths: set[Path]) -> None:
    for path in index.ignored:
        if path.is_dir() and path != plan.out:
            plan.add_note("subdirectory not searched; pass --recursive", path)
        elif path not in (plan.out, plan.out / "report.html"):
            plan.add_note("ignored, not an image or video file", path)
    if not (plan.manifest and plan.root.is_dir()):
        return
    root_hash, planned_inputs = plan.root_hash, {task.file.path for task in (*plan.pending, *plan.done)}
    for name, (*_, entry) in plan.manifest.entries.items():
        path, input_path = plan.out / name, plan.root / entry.input
        is_unassigned = entry.input_root == root_hash and path not in assigned_paths and path.exists()
        if is_unassigned and (input_path in planned_inputs or not input_path.exists()):
            plan.add_note("kept from an earlier run, although no current input produces it", path)


def _assign_output_paths(
    specs: dict[ImageFile, OutputSpec], manifest: OutputManifest, progress: bool
) -> dict[ImageFile, Path]:
    """Keep each input's relative path and stem. Inputs that would share a name keep their extension: `a.tif.png`."""
    stem_counts: Counter[tuple[str, str]] = Counter()
    entries_by_input = defaultdict(list)
    taken_by_directory: dict[str, set[str]] = defaultdict(set)
    for name, (*_, entry) in manifest.entries.items():
        entries_by_input[entry.input, get_canonical_extension(PurePosixPath(name))].append(entry)
        taken_by_directory[os.path.dirname(name).casefold()].add(os.path.basename(name).casefold())
    paths, new_files = {}, []
    with ProgressBar("Checking outputs", len(specs), "files", progress and len(manifest.entries) > 100) as bar:
        for file, spec in specs.items():
            stem_counts[file.relative.with_suffix("").as_posix().casefold(), spec.extension] += 1
            if own_entry := _find_own_entry(file, entries_by_input[file.relative.as_posix(), spec.extension]):
                paths[file] = manifest.directory / own_entry.output
            else:
                new_files.append(file)
            bar.update()
    # An input whose name is already valid for its output has priority.
    for file in sorted(new_files, key=lambda file: get_canonical_extension(file.relative) != specs[file].extension):
        relative, extension = file.relative, specs[file].extension
        stem, suffix = relative.stem, relative.suffix
        taken = taken_by_directory[os.path.dirname(relative.as_posix()).casefold()]
        if get_canonical_extension(relative) != extension:
            suffix = f".{extension}"
            is_shared = stem_counts[relative.with_suffix("").as_posix().casefold(), extension] > 1
            is_taken = (stem + suffix).casefold() in taken and not entries_by_input[relative.as_posix(), extension]
            stem = relative.name if is_shared or is_taken else stem
        paths[file] = manifest.directory / relative.parent / make_unique_name(stem, suffix, taken)
    return paths


def _find_own_entry(file: ImageFile, entries: list[ManifestEntry]) -> ManifestEntry | None:
    """Return the entry of this input or of an earlier version of it. Memory cards reuse names for other photos."""
    try:
        if exact_entry := next((entry for entry in entries if entry.matches_input(file)), None):
            return exact_entry
        candidates = [entry for entry in entries if entry.signature and entry.capture_time == file.capture_time]
        signature = compute_signature(file.decode_image().pixels) if candidates else ""
    except SodaError:  # It is reported when its task decodes it.
        return None
    return next((entry for entry in candidates if is_edit_of_same_photo(entry.signature, signature)), None)
