"""An image's metadata, in one form for every file format."""

import re
from dataclasses import dataclass, field, replace

import pyvips

from sodasr_plugin.files import ASSETS
from sodasr_plugin.media.exif import create_metadata_image, get_exif_text, get_field, sanitize_exif
from sodasr_plugin.media.formats import contains_image
from sodasr_plugin.media.iptc import extract_iptc_records
from sodasr_plugin.media.xmp import remove_stale_properties


@dataclass(frozen=True)
class Metadata:
    exif: bytes | None = None
    """A TIFF structure."""
    xmp: bytes | None = None
    iptc: bytes | None = None
    profile: bytes | None = None
    """An ICC profile."""
    color_chunks: dict[bytes, bytes] = field(default_factory=dict)
    """PNG's other descriptions of a color space."""
    texts: dict[str, str] = field(default_factory=dict)
    """PNG's text entries."""
    resolution: tuple[float, float] | None = None
    """Horizontal and vertical pixels per millimeter."""
    omissions: tuple[str, ...] = ()
    """Descriptions of the parts of the file that no output carries."""

    @classmethod
    def from_vips(cls, image: pyvips.Image) -> Metadata:
        exif, xmp, iptc, profile = (
            get_field(image, name) for name in ("exif-data", "xmp-data", "iptc-data", "icc-profile-data")
        )
        return cls(exif, xmp, iptc, profile, resolution=(image.xres, image.yres))

    def sanitize_fields(self) -> Metadata:
        """Remove every embedded image, which may show what was cropped or redacted, and every stale property."""
        exif, profile, omissions = sanitize_exif(self.exif), self.profile, self.omissions
        if self.exif and _has_maker_note(self.exif):
            omissions += ("the EXIF MakerNote, which can contain a preview, was removed",)
        if profile:  # Some writers pad a profile, and PNG readers reject one that is longer than it declares.
            profile = profile[: int.from_bytes(profile[:4])]
        elif exif and get_exif_text(create_metadata_image(exif), "ifd4-InteroperabilityIndex") == "R03":
            profile = (ASSETS / "adobe_rgb.icc").read_bytes()
        return replace(
            self,
            exif=exif,
            xmp=self.xmp and remove_stale_properties(self.xmp),
            iptc=extract_iptc_records(self.iptc),
            profile=profile,
            texts={keyword: text for keyword, text in self.texts.items() if not contains_image(text.encode())},
            omissions=omissions,
        )

    def strip_private_fields(self) -> Metadata:
        """Keep only what is needed to show the same colors at the same print size."""
        return replace(self, exif=None, xmp=None, iptc=None, texts={})


def _has_maker_note(exif: bytes) -> bool:
    """Look for tag 0x927C of type BYTE or UNDEFINED, in either byte order."""
    return bool(re.search(rb"\x92\x7c\0[\x01\x07]|\x7c\x92[\x01\x07]\0", exif))
