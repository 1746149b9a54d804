"""The size of an output."""

from typing import Annotated

from pydantic import Field, PositiveInt

from sodasr_plugin.errors import SodaError
from sodasr_plugin.schema import parse_value

MAX_OUTPUT_MEGAPIXELS = 1000


class OutputSize:
    """`--scale`, or `--width` and `--height`. With both of those, the output fits inside them."""

    def __init__(self, scale: float | None = None, width: int | None = None, height: int | None = None) -> None:
        scale_type = Annotated[float, Field(ge=1, allow_inf_nan=False)]
        self.scale: float | None = None if scale is None else parse_value(scale_type, scale, "--scale")  # type: ignore[arg-type]
        self.width = None if width is None else parse_value(PositiveInt, width, "--width")
        self.height = None if height is None else parse_value(PositiveInt, height, "--height")
        if self.scale and (self.width or self.height):
            raise SodaError("--scale cannot be combined with --width or --height")

    def compute_size(self, input_size: tuple[int, int], network_scale: int, pixel_aspect: float = 1) -> tuple[int, int]:
        """Return the output's (height, width). `width` limits the displayed width, which includes `pixel_aspect`."""
        height, width = input_size
        limits = ((self.height, height), (self.width, width * pixel_aspect))
        factor = min((limit / length for limit, length in limits if limit), default=self.scale or network_scale)
        return max(1, round(height * factor)), max(1, round(width * factor))
