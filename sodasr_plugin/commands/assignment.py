"""Assigning each input of `enhance` to a stored network that suits it, or to a group that needs a new one."""

import shutil
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from sodasr_plugin.analysis.matching import AdaptationProfile, estimate_group_hypotheses, is_matching_group
from sodasr_plugin.commands.methods import Method, MethodSelector
from sodasr_plugin.commands.network_cache import CachedNetwork, GroupRecord
from sodasr_plugin.commands.output_options import hash_text
from sodasr_plugin.commands.output_plan import OutputPlan
from sodasr_plugin.data.groups import ImageGroup, group_images
from sodasr_plugin.media.reader import ImageFile


@dataclass
class Assignment:
    files: list[ImageFile]
    cache: CachedNetwork
    method_key: str
    is_new: bool = False
    """Whether any run in the cache's directory is for other files."""

    @property
    def name(self) -> str:
        return self.cache.record.name or self.cache.record.key.rpartition("/")[0] or "Unnamed camera"

    @property
    def needs_adaptation(self) -> bool:
        return self.cache.record.summary is None

    def save_record(self) -> None:
        if self.is_new:
            shutil.rmtree(self.cache.directory, ignore_errors=True)
        self.cache.save_record(
            members=sorted({*self.cache.record.members, *(file.partial_hash for file in self.files)})
        )


def assign_networks(
    plan: OutputPlan, selector: MethodSelector, state_directory: Path, progress: bool
) -> list[Assignment]:
    """Return the assignments, the largest first. Nothing is written.

    A file keeps the network that it has. The other files are grouped, and a group reuses a stored network only if
    its estimated degradation matches.
    """
    files = sorted((task.file for task in (*plan.pending, *plan.done)), key=lambda file: file.partial_hash)
    stored = [
        Assignment([], cached, method.key)
        for method in selector.list_all_methods()
        for cached in CachedNetwork.list_stored(state_directory / "networks" / method.key)
        if cached.record.variant in (None, method.variant)
    ]
    is_final = [not (each.needs_adaptation or each.cache.record.needs_more) for each in stored]
    final = [each for each, value in zip(stored, is_final, strict=True) if value]
    owners = {member: each for each in final for member in each.cache.record.members}
    unassigned: list[ImageFile] = []
    for file in files:
        (owners[file.partial_hash].files if file.partial_hash in owners else unassigned).append(file)
    for each in final:
        if each.files and not each.cache.record.profile and (hypotheses := estimate_group_hypotheses(each.files)):
            each.cache.record = replace(each.cache.record, profile=AdaptationProfile.from_hypothesis(hypotheses[0]))
    pending_paths, created = {task.file.path for task in plan.pending}, []
    for group in group_images(unassigned, progress=progress):
        members = sorted({file.partial_hash for file in group.files})
        same_run = next((each for each in stored if _is_same_run(each, members, plan.root)), None)
        if match := same_run or _find_matching_network(group, final):
            match.files += group.files
        elif any(file.path in pending_paths for file in group.files):
            created.append(
                _create_assignment(group, members, selector.select_method(group), plan.root, state_directory)
            )
    return sorted((each for each in (*stored, *created) if each.files), key=lambda each: -len(each.files))


def _is_same_run(stored: Assignment, members: list[str], root: Path) -> bool:
    record = stored.cache.record
    return sorted(set(record.members)) == members and (not stored.needs_adaptation or record.root == str(root))


def _find_matching_network(group: ImageGroup, stored: list[Assignment]) -> Assignment | None:
    get_hypotheses = cache(lambda: estimate_group_hypotheses(group.files))
    for candidate in stored:
        record = candidate.cache.record
        if (
            record.key == group.key
            and record.profile
            and is_matching_group(record.profile, get_hypotheses(), bool(group.key))
        ):
            return candidate
    return None


def _create_assignment(
    group: ImageGroup, members: list[str], method: Method, root: Path, state_directory: Path
) -> Assignment:
    directory = state_directory / "networks" / method.key / hash_text(f"{members} {method.variant}")[:12]
    record = GroupRecord(group.key, str(root), members, name=group.name, variant=method.variant)
    return Assignment(group.files, CachedNetwork(directory, record), method.key, is_new=True)
