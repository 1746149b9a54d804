"""The training state file, and the migrations from its earlier formats.

It holds no generator state, data position or learning rate: those are functions of the seed and the iteration.
"""

from pathlib import Path
from typing import Any

from sodasr_plugin.errors import SodaError
from sodasr_plugin.networks.checkpoint import load_file, save_file

FORMAT_VERSION = 3

_VERSION_3_STATE_KEYS = {"source": "source_hash", "pairs": "has_synthetic_pairs", "calibration": "analysis"}
_VERSION_3_SOAP_KEYS = {
    "count": "step",
    "axes": "eigenbases",
    "spreads": "preconditioners",
    "mean": "exp_avg",
    "square": "exp_avg_sq",
}
_VERSION_3_ANALYSIS_KEYS = {
    "blur_evenness": "kernel_shape",
    "camera": "degradation",
    "chance": "probability",
    "decision": "plan",
    "detailed_pixels": "detailed_pixel_count",
    "disagreement": "lr_consistency_error",
    "doubt": "uncertainty",
    "drift": "color_shift",
    "explanation": "hypothesis",
    "fine_photos": "is_lq_usable_as_hr",
    "kind": "type",
    "label_weight": "pseudo_label_weight",
    "needed_gain": "required_gain",
    "noise_colour": "noise_color",
    "photos": "image_count",
    "scale_free": "is_scale_invariant",
    "source_draws_texture": "source_synthesizes_texture",
    "source_on_probe": "source_on_reference",
    "strength": "interpolation_weight",
    "verdict": "status",
}
_VERSION_3_STATUSES = {
    "fits": "no domain gap",
    "too little detail": "insufficient detail",
    "cameras conflict": "conflicting groups",
}


def write_state(directory: Path, iteration: int, content: dict[str, Any]) -> None:
    # BasicSR's loop reads `epoch` and `iter`. A run is a single epoch.
    header = {"format_version": FORMAT_VERSION, "epoch": 0, "iter": iteration}
    save_file(directory / f"{iteration}.state", header | content)


def read_state(path: Path) -> dict[str, Any]:
    """Return the state in `path`, migrated to `FORMAT_VERSION`."""
    state = load_file(path)
    if not isinstance(state, dict) or "format_version" not in state:
        raise SodaError(f"{path} is not a training state of SODAModel (path.resume_state)")
    if (version := state["format_version"]) > FORMAT_VERSION:
        raise SodaError(f"{path} has format {version}, from a newer sodasr; upgrade to resume it")
    for migrate in (_migrate_version_1, _migrate_version_2)[version - 1 :]:
        state = migrate(state)
    return state | {"format_version": FORMAT_VERSION}


def find_latest_state(directory: Path) -> Path | None:
    paths = (path for path in directory.glob("*.state") if path.stem.isdigit())
    return max(paths, key=lambda path: int(path.stem), default=None)


def _migrate_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """Version 1 stored a degradation without its uncertainty, so the images are analyzed again."""
    target = state.pop("target")
    return state | {"pairs": target is not None, "calibration": None}


def _migrate_version_2(state: dict[str, Any]) -> dict[str, Any]:
    """Rename the keys, and add each optimizer's type. Its parameter names were not stored."""
    state = {_VERSION_3_STATE_KEYS.get(key, key): value for key, value in state.items()}
    if analysis := state["analysis"]:
        unrenamed = {"images_hash": analysis.pop("photos"), "options": analysis.pop("options")}
        state["analysis"] = _rename_keys(analysis, _VERSION_3_ANALYSIS_KEYS) | unrenamed
    state["optimizers"] = [
        {
            "is_soap": any("axes" in entry for entry in moments.values()),
            "parameter_names": None,
            "state": _rename_keys(moments, _VERSION_3_SOAP_KEYS),
        }
        for moments in state["optimizers"]
    ]
    return state


def _rename_keys(value: Any, names: dict[str, str]) -> Any:
    if isinstance(value, list):
        return [_rename_keys(item, names) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        names.get(key, key): _VERSION_3_STATUSES.get(item, item) if key == "verdict" else _rename_keys(item, names)
        for key, item in value.items()
    }
