"""Validating the loss options of a run, resolving `loss_weight: auto`, and building the loss terms."""

from typing import Any, NamedTuple

from basicsr.utils.registry import LOSS_REGISTRY

from sodasr_plugin.errors import ErrorCollector, SodaError
from sodasr_plugin.losses.gan import GanTerm
from sodasr_plugin.losses.terms import BackProjectionTerm, CriterionTerm, LossTerm, PairTerm
from sodasr_plugin.losses.texture import TextureTerm
from sodasr_plugin.schema import ComponentConfig, build_component, find_component, validate_arguments
from sodasr_plugin.training.options import TrainOptions

LossConfigs = dict[str, ComponentConfig]
"""Loss configs by their key under `train`, such as `pixel_opt` or `extra_losses.mine`."""


class LossOption(NamedTuple):
    default_type: str
    log_key: str
    term_class: type[CriterionTerm] | None = None
    """None for the paper's losses, which `optimize_parameters` calls itself."""


LOSS_OPTIONS = {
    "pixel_opt": LossOption("RectifiedL1Loss", "l_rec"),
    "perceptual_opt": LossOption("VGGPerceptualLoss", "l_percep"),
    "low_freq_opt": LossOption("WaveletLowLoss", "l_low"),
    "high_freq_opt": LossOption("WaveletHighLoss", "l_high_g"),
    "texture_opt": LossOption("TextureLoss", "l_texture", TextureTerm),
    "reconciled_opt": LossOption("L1Loss", "l_reconciled", BackProjectionTerm),
    "gan_opt": LossOption("GANLoss", "l_gan_g", GanTerm),
    "cross_scale_opt": LossOption("L1Loss", "l_pair", PairTerm),
    "pair_perceptual_opt": LossOption("DISTSLoss", "l_pair_percep", PairTerm),
    "grid_opt": LossOption("GridLoss", "l_grid", PairTerm),
}
PAPER_LOSS_KEYS = tuple(key for key, option in LOSS_OPTIONS.items() if option.term_class is None)
_AUTO_WEIGHT_KEYS = ("pixel_opt", "cross_scale_opt")
_ADVERSARIAL_KEYS = {"high_freq_opt", "gan_opt"}
_EXTRA_PREFIX = "extra_losses."
_SPECIAL_TYPES = ("GANLoss", "MultiScaleGANLoss", "GANFeatLoss", "WeightedTVLoss", "WaveletHighLoss", "RectifiedL1Loss")
"""Losses whose arguments are not just two image batches."""


def _collect_builtin_configs(train: TrainOptions) -> LossConfigs:
    """Return the config of each of `LOSS_OPTIONS` that `train` sets, whatever its weight, with defaults filled in."""
    return {
        key: {"type": option.default_type} | ({"gan_type": "vanilla"} if key == "gan_opt" else {}) | config
        for key, option in LOSS_OPTIONS.items()
        if (config := getattr(train, key)) is not None
    }


def validate_loss_configs(train: TrainOptions, scale: int) -> LossConfigs:
    """Return the configs whose weight is not 0, with their default `type` filled in."""
    configs = {f"{_EXTRA_PREFIX}{name}": config for name, config in train.extra_losses.items()}
    configs |= _collect_builtin_configs(train)
    with ErrorCollector() as errors:
        for key, config in list(configs.items()):
            with errors.collect_errors():
                if not _validate_loss_config(key, config):
                    del configs[key]
    if not configs:
        raise SodaError(f"train: no loss is enabled; add one of {', '.join(LOSS_OPTIONS)}")
    if configs.keys() >= _ADVERSARIAL_KEYS:
        raise SodaError("train.gan_opt: it cannot share network_d with train.high_freq_opt; remove one of them")
    if scale == 1 and (pair_keys := _list_pair_keys(configs)):
        raise SodaError(f"train.{min(pair_keys)}: training pairs need a scale above 1")
    return configs


def _validate_loss_config(key: str, config: ComponentConfig) -> bool:
    """Return whether the loss is enabled."""
    option_path = f"train.{key}"
    loss_class = find_component(LOSS_REGISTRY, config, option_path)
    is_term = isinstance(loss_class, type) and issubclass(loss_class, LossTerm)
    if key.startswith(_EXTRA_PREFIX):
        if not is_term:
            raise SodaError(f"{option_path}.type: {config['type']} is not a subclass of sodasr_plugin.LossTerm")
        if any(_get_log_key(key) == option.log_key for option in LOSS_OPTIONS.values()):
            raise SodaError(f"{option_path}: its log key {_get_log_key(key)} is reserved; choose another name")
    elif is_term:
        raise SodaError(f"{option_path}.type: {config['type']} is a LossTerm; put it under train.extra_losses")
    elif config["type"] != (default_type := LOSS_OPTIONS[key].default_type) and (
        key in _ADVERSARIAL_KEYS or config["type"] in _SPECIAL_TYPES
    ):
        raise SodaError(f"{option_path}.type: {config['type']} is not valid here; use {default_type}")
    if config.get("loss_weight") == "auto":
        if key not in _AUTO_WEIGHT_KEYS:
            raise SodaError(f"{option_path}.loss_weight: only {' and '.join(_AUTO_WEIGHT_KEYS)} accept auto")
        config = config | {"loss_weight": 1}
    weight = validate_arguments(loss_class, config, option_path).get("loss_weight", 1)
    if not isinstance(weight, int | float) or not weight >= 0:
        raise SodaError(f"{option_path}.loss_weight: expected a non-negative number, not {weight!r}")
    return weight > 0


def select_sharp_photo_configs(train: TrainOptions) -> LossConfigs:
    """Return the losses of `train.sharp_photo_weights`, whose weights replace their own, even a weight of 0."""
    configs, weights = _collect_builtin_configs(train), train.sharp_photo_weights
    return {key: configs[key] | {"loss_weight": weight} for key, weight in weights.items() if key in configs}


def uses_synthetic_pairs(configs: LossConfigs) -> bool:
    return bool(_list_pair_keys(configs))


def _list_pair_keys(configs: LossConfigs) -> list[str]:
    def get_term_class(key: str) -> Any:
        return LOSS_OPTIONS[key].term_class if key in LOSS_OPTIONS else find_component(LOSS_REGISTRY, configs[key], key)

    return [key for key in configs if getattr(get_term_class(key), "uses_synthetic_pairs", False)]


def resolve_auto_weights(configs: LossConfigs, pseudo_label_weight: float | None, min_weight: float) -> LossConfigs:
    """Replace each `loss_weight: auto` by a number, and drop a loss for which that is 0.

    `pixel_opt` gets max(pseudo_label_weight, min_weight) and `cross_scale_opt` gets 1 - pseudo_label_weight. If only
    one of the two is enabled, or `pseudo_label_weight` is None, the weight is 1.
    """
    weights = dict.fromkeys(_AUTO_WEIGHT_KEYS, 1.0)
    if pseudo_label_weight is not None and configs.keys() >= weights.keys():
        weights = {"pixel_opt": max(pseudo_label_weight, min_weight), "cross_scale_opt": 1 - pseudo_label_weight}
    resolved = {
        key: config | {"loss_weight": weights[key]} if config.get("loss_weight") == "auto" else config
        for key, config in configs.items()
    }
    return {key: config for key, config in resolved.items() if config.get("loss_weight") != 0}


def build_loss_terms(configs: LossConfigs) -> dict[str, LossTerm]:
    """Return the losses that are not the paper's, by log key."""
    terms = {}
    for key, config in configs.items():
        if key not in PAPER_LOSS_KEYS:
            loss = build_component(LOSS_REGISTRY, config, f"train.{key}")
            term_class = LOSS_OPTIONS[key].term_class if key in LOSS_OPTIONS else None
            terms[_get_log_key(key)] = term_class(loss) if term_class else loss
    return terms


def describe_losses(configs: LossConfigs) -> list[str]:
    return [
        f"{_get_log_key(key)}: {key}, {config['type']}, weight {float(config.get('loss_weight', 1)):g}"
        for key, config in configs.items()
    ]


def _get_log_key(key: str) -> str:
    return LOSS_OPTIONS[key].log_key if key in LOSS_OPTIONS else f"l_{key.removeprefix(_EXTRA_PREFIX)}"
