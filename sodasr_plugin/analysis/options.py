"""The options under `train.camera`."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from sodasr_plugin.degradation.jpeg import JpegSettings
from sodasr_plugin.degradation.model import DEGRADATION_REGISTRY, Degradation
from sodasr_plugin.schema import ComponentConfig, Fraction, Options, build_component


class KnownDegradationOptions(Options):
    """The parameters of a known degradation."""

    blur: float = Field(default=0, ge=0, le=4, description="The blur's standard deviation, in LQ pixels.")
    blur_across: float | None = Field(
        default=None, ge=0, le=4, description="The standard deviation along the minor axis of a directional blur."
    )
    blur_angle: float = Field(default=0, description="The blur's direction, in degrees clockwise from horizontal.")
    blur_evenness: Fraction = Field(default=0, description="The kernel shape: 0 is Gaussian, 0.75 defocus, 1 motion.")
    sharpen: float = Field(default=0, ge=0, le=5, description="The amount of unsharp masking.")
    sharpen_radius: float = Field(default=1, gt=0, le=5, description="The unsharp mask's radius, in LQ pixels.")
    smoothing: float = Field(default=0, ge=0, le=8, description="The shortest period that survives, in LQ pixels.")
    noise: float = Field(default=0, ge=0, le=100, description="The standard deviation per channel, in 8-bit units.")
    jpeg_quality: int | None = Field(default=None, ge=1, le=100, description="The JPEG quality, on libjpeg's scale.")


def _get_known_tag(value: Any) -> str:
    return "<custom>" if isinstance(value, dict) and "type" in value else "<parameters>"


KnownDegradation = Annotated[
    Annotated[KnownDegradationOptions, Tag("<parameters>")] | Annotated[ComponentConfig, Tag("<custom>")],
    Discriminator(_get_known_tag),
]


class DegradationOptions(Options):
    known: KnownDegradation | None = Field(
        default=None,
        description="The degradation's parameters, or `{type: Name}` of a registered class. Estimated by default.",
    )
    doubt: Fraction | Literal["auto"] = Field(
        default="auto", description="The degradation's uncertainty. Lower values deconvolve more strongly."
    )
    strength: Fraction | Literal["auto"] = Field(
        default="auto",
        description="The interpolation weight between the source (0) and the trained network (1). `auto` follows the "
        "analysis. A number above 0 forces adaptation even if no domain gap is found.",
    )

    @property
    def is_custom(self) -> bool:
        return isinstance(self.known, dict)

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def build_known_degradation(self) -> Degradation | None:
        known = self.known
        if known is None:
            return None
        if isinstance(known, dict):
            return build_component(DEGRADATION_REGISTRY, known, "train.camera.known")
        return Degradation.create_gaussian(
            known.blur,
            known.blur_across,
            known.blur_angle,
            known.noise / 255,
            kernel_shape=known.blur_evenness,
            sharpen=known.sharpen,
            sharpen_radius=known.sharpen_radius,
            smoothing=known.smoothing,
            jpeg=(JpegSettings.from_quality(known.jpeg_quality),) if known.jpeg_quality else (),
        )
