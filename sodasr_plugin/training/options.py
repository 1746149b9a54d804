"""SODAModel's options, with types, defaults and descriptions. scripts/options_page.py renders docs/options.md."""

from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from sodasr_plugin.analysis.options import DegradationOptions
from sodasr_plugin.devices import Device
from sodasr_plugin.errors import SodaError
from sodasr_plugin.evaluation.validation import ValOptions
from sodasr_plugin.inference.wrapper import Precision
from sodasr_plugin.schema import ComponentConfig, Fraction, Options, UserPath

CACHED_PATCH_SIZE = 64
Decay = Annotated[float, Field(ge=0, lt=1)]


def _describe_loss(description: str) -> ComponentConfig | None:
    return Field(default=None, description=description)


class OptimizerOptions(Options):
    type: Literal["Adam", "AdamW", "SOAP"] = Field(
        default="Adam",
        description="SOAP is Adam in the eigenbasis of each layer's gradients; it needs fewer iterations.",
    )
    lr: PositiveFloat = Field(default=1e-4, description="The learning rate.")
    betas: tuple[Decay, Decay] = Field(default=(0.9, 0.99), description="The decay rates of the two moments.")
    eps: PositiveFloat = Field(default=1e-8, description="Added to the root of the second moment.")
    weight_decay: NonNegativeFloat = Field(default=0, description="The weight decay.")


class StudentOptimizerOptions(OptimizerOptions):
    lr: PositiveFloat | Literal["auto"] = Field(  # type: ignore[assignment]
        default="auto", description="The learning rate. `auto` derives it from the network's output sensitivity."
    )
    auto_factor: PositiveFloat = Field(default=1, description="Multiplies the `auto` learning rate.")


class TeacherOptions(Options):
    weights: Literal["ema", "source", "auto"] = Field(
        default="ema",
        description="The network that predicts pseudo-labels. `auto` is `source` if that was trained on a real "
        "camera's pairs, and `ema` otherwise.",
    )
    views: int = Field(default=8, ge=1, le=8, description="The number of flips and rotations in the self-ensemble.")
    turn: bool = Field(
        default=True,
        description="Enables flips and rotations. Disable it for a GAN-trained network: averaging removes texture.",
    )
    uncertainty: Literal["none", "views", "gumbel", "auto"] = Field(
        default="views",
        description="The samples of Eq. 6: the ensemble's `views`, or `gumbel` passes (Eq. 5), which need a softmax or "
        "a sigmoid gate. `auto` is `gumbel` if the network has one.",
    )
    passes: int = Field(default=5, ge=2, le=64, description="N, the number of `gumbel` self-ensembles.")
    tau: PositiveFloat = Field(default=0.1, description="The Gumbel-Softmax temperature.")
    alpha: PositiveFloat = Field(default=4e-4, description="The variance scale of Eq. 7.")
    beta: float = Field(default=1.5, ge=1, description="The offset of Eq. 7: confidence is in (beta - 1, beta - 0.5].")
    scenes: bool | Literal["auto"] = Field(
        default=True,
        description="Uses corrected pseudo-labels as pseudo-HR too. With `auto`, pseudo-HR is patches of the images if "
        "they are clean, and otherwise each LQ patch is paired with its back-projected pseudo-label.",
    )
    correct: bool = Field(
        default=False, description="Corrects the pseudo-labels' low frequencies from the deconvolved LQ."
    )
    least_weight: Fraction = Field(default=0, description="The minimum of `pixel_opt.loss_weight: auto`.")
    bank: NonNegativeInt = Field(
        default=0,
        description="Caches pseudo-labels for this many 64-pixel patches, and trains on crops of them. The cache is "
        "predicted once, so it needs a fixed teacher.",
    )


class TrainOptions(Options):
    total_iter: int = Field(ge=1, le=10**8, description="The number of iterations.")
    warmup_iter: int = Field(default=-1, description="The number of linear warm-up iterations.")
    scheduler: ComponentConfig | None = Field(
        default=None,
        description="BasicSR's `MultiStepLR` or `CosineAnnealingRestartLR`. By default, one cosine over `total_iter`.",
    )
    optim_g: StudentOptimizerOptions = StudentOptimizerOptions()
    optim_wat: OptimizerOptions = OptimizerOptions()
    optim_d: OptimizerOptions = OptimizerOptions()
    learning_share: Annotated[float, Field(gt=0, le=1)] | Literal["auto"] = Field(
        default=1.0,
        description="The fraction of parameters that is trained, counted from the output. `auto` is 1.8 M parameters, "
        "or all of them when training on back-projected pseudo-labels.",
    )
    ema_decay: Decay = Field(default=0.98, description="The decay of Eq. 4. With 0, the teacher stays the source.")
    ema_start: NonNegativeInt = Field(default=0, description="The number of iterations before the first EMA update.")
    strength: Fraction = Field(default=1, description="Multiplies the interpolation weight, like `--strength`.")
    teacher: TeacherOptions = TeacherOptions()
    camera: DegradationOptions = DegradationOptions()
    wat_probability: Fraction = Field(default=0.5, description="The fraction of iterations that use WAT.")
    wat_site: str | None = Field(
        default=None,
        description="The layer that WAT is inserted before, such as `conv_after_body`. Detected by default.",
    )
    max_bad_steps: PositiveInt = Field(default=5, description="This many consecutive non-finite steps stop the run.")
    pixel_opt: ComponentConfig | None = _describe_loss(
        "Eq. 8: the SR against the pseudo-label, weighted by confidence."
    )
    perceptual_opt: ComponentConfig | None = _describe_loss("Eq. 12's perceptual loss against the pseudo-label.")
    low_freq_opt: ComponentConfig | None = _describe_loss("Eq. 9: the SR's low band against the (deconvolved) LQ's.")
    high_freq_opt: ComponentConfig | None = _describe_loss("Eq. 10-11: the adversarial loss on the high bands.")
    texture_opt: ComponentConfig | None = _describe_loss("Keeps the pseudo-label's amount of high-frequency texture.")
    reconciled_opt: ComponentConfig | None = _describe_loss(
        "The SR against the back-projected pseudo-label at LQ size. Active only when training on those."
    )
    gan_opt: ComponentConfig | None = _describe_loss("An adversarial loss between the SR and patches of the images.")
    cross_scale_opt: ComponentConfig | None = _describe_loss("The pixel loss on training pairs.")
    pair_perceptual_opt: ComponentConfig | None = _describe_loss("A perceptual loss on training pairs.")
    grid_opt: ComponentConfig | None = _describe_loss(
        "Penalizes the checkerboard artifacts that a perceptual loss causes in pixel-shuffle upsamplers."
    )
    sharp_photo_weights: dict[
        Literal["cross_scale_opt", "pair_perceptual_opt", "texture_opt", "grid_opt"], PositiveFloat
    ] = Field(
        default={},
        description="With `teacher.scenes: auto`, degraded photographs train on bundled sharp photos instead of "
        "pseudo-labels. Only the losses named here are then active, with these weights instead of their own.",
    )
    extra_losses: dict[str, ComponentConfig] = Field(
        default={}, description="Registered `LossTerm` classes by name. Each is logged as `l_<name>`."
    )


class PathOptions(Options):
    pretrain_network_g: UserPath = Field(description="The source checkpoint.")
    param_key_g: str | None = Field(
        default=None, description="The key of the weights in it. By default `params_ema`, then `params`."
    )
    pretrain_network_teacher: UserPath | None = Field(
        default=None, description="A separate teacher checkpoint, which is distilled into `network_g`."
    )
    strict_load_g: Literal[True] | None = Field(default=None, description="Loading is always strict.")
    resume_state: UserPath | None = Field(default=None, description="A `.state` file to resume from.")
    experiments_root: UserPath | None = Field(
        default=None, description="The parent of the run's directory. By default `experiments`."
    )
    # BasicSR sets the rest.
    results_root: UserPath | None = None
    models: UserPath | None = None
    training_states: UserPath | None = None
    log: UserPath | None = None
    visualization: UserPath | None = None


class LoggerOptions(Options):
    print_freq: PositiveInt = 100
    save_checkpoint_freq: PositiveInt = 500
    use_tb_logger: bool = True
    console: Literal["log", "bar", "quiet"] = Field(
        default="log", description="Prints the whole log, warnings with a progress bar, or only warnings."
    )
    wandb: ComponentConfig | None = None


def _validate_directory_name(name: str) -> str:
    if not name.strip(". ") or "/" in name or "\\" in name:
        raise ValueError(f"{name!r} is not a valid directory name")
    return name


class RunOptions(Options):
    name: Annotated[str, AfterValidator(_validate_directory_name)] = Field(description="The run's directory name.")
    model_type: str
    scale: PositiveInt = Field(description="The network's scale factor.")
    num_gpu: NonNegativeInt | Literal["auto"] = Field(
        default="auto", description="0 selects the CPU. Each process uses one GPU; torchrun starts several."
    )
    device: Device = Field(default="auto", description="`auto` is the first of CUDA, MPS and the CPU that works.")
    manual_seed: int | None = Field(
        default=None, ge=0, lt=2**31, description="Random by default. A resumed run keeps its original seed."
    )
    precision: Precision = Field(
        default="auto",
        description="The networks' training precision. `auto` is bf16 if that is fast and the output matches "
        "fp32's. Weights, EMA, variance, wavelets and validation are always fp32.",
    )
    arch: UserPath | None = Field(
        default=None, description="A Python file that registers networks, losses or degradations, like `--arch`."
    )
    datasets: dict[str, ComponentConfig] = Field(default_factory=dict)
    network_g: ComponentConfig = Field(
        description="Any registered arch. `{type: SpandrelArch}` is the network that spandrel detects in the "
        "checkpoint; in a test file, add `checkpoint:`."
    )
    network_teacher: ComponentConfig | None = Field(
        default=None, description="The arch of `path.pretrain_network_teacher`, if it cannot be detected."
    )
    network_wat: ComponentConfig | None = Field(
        default=None,
        description="`{type: WATArch}`, with `levels` [1, 2, 3, 4], `num_heads` 6, `num_points` 4, `mlp_ratio` 4 and "
        "`dropout` 0.25.",
    )
    network_d: ComponentConfig | None = Field(
        default=None,
        description="By default `HighBandDiscriminator` for `high_freq_opt`, and `UNetDiscriminatorSN` for `gan_opt`.",
    )
    path: PathOptions
    train: TrainOptions | None = None
    val: ValOptions | None = None
    logger: LoggerOptions = LoggerOptions()
    dist_params: ComponentConfig | None = None
    find_unused_parameters: bool = True
    # BasicSR sets the rest.
    is_train: bool = True
    dist: bool = False
    rank: int = 0
    world_size: int = 1
    auto_resume: bool = False
    root_path: str | None = None

    @model_validator(mode="after")
    def _check_pseudo_label_cache(self) -> RunOptions:
        train = self.train
        has_cache = train and train.teacher.bank and not self.path.pretrain_network_teacher
        if train and has_cache and train.ema_decay and train.teacher.weights == "ema":
            raise ValueError("train.teacher.bank cannot follow an EMA teacher; set train.teacher.weights: source")
        return self

    def get_train_options(self) -> TrainOptions:
        """Return `train`, which only a test run may omit."""
        if self.train is None:
            raise SodaError("train: this option is required")
        return self.train
