"""Files that are easy to misread, and what an output must carry over."""

import errno
import io
import os
import struct
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
import pytest
import pyvips
import tifffile
from PIL import ExifTags, Image, ImageCms, IptcImagePlugin, PngImagePlugin
from support import LQ_DIRECTORY, STARTER

import sodasr_plugin
from sodasr_plugin.errors import SodaError
from sodasr_plugin.files import ASSETS
from sodasr_plugin.media import decoders, formats, png_chunks, png_encoder
from sodasr_plugin.media.index import index_images
from sodasr_plugin.media.reader import ImageFile

RGB = np.array(Image.open(LQ_DIRECTORY / "astronaut.png"))[20:52, 30:78]
DEEP = RGB.astype(np.uint16) * 257
Tag = ExifTags.Base


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def upscale(directory, **keywords):
    return sodasr_plugin.upscale(STARTER, directory, directory.parent / "out", **keywords)


def open_single_output(directory, **keywords):
    (path,) = upscale(directory, **keywords).outputs.values()
    return Image.open(path)


def read_8bit_values(path):
    pixels = ImageFile.from_path(path).decode_image().pixels
    return pixels * (255 / np.iinfo(pixels.dtype).max)


def write_ppm(path, top):
    path.write_bytes(
        b"P6 48 32 %d\n" % top + (RGB * (top / 255)).round().astype(">u2" if top > 255 else "u1").tobytes()
    )


WRITERS = {
    "planar.tif": lambda path: tifffile.imwrite(
        path, DEEP.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"
    ),
    "float.tif": lambda path: tifffile.imwrite(path, (RGB / 255).astype(np.float32), photometric="rgb"),
    "signed.tif": lambda path: tifffile.imwrite(path, (DEEP // 2).astype(np.int16), photometric="rgb"),
    "ten_bits.ppm": lambda path: write_ppm(path, 1023),
    "eight_bits.ppm": lambda path: write_ppm(path, 255),
    "plain.bmp": lambda path: Image.fromarray(RGB).save(path),
    "really_png.jpg": lambda path: Image.fromarray(RGB).save(path, "PNG"),
    "ten_bits.hif": lambda path: pillow_heif.from_bytes("RGB;16", (48, 32), DEEP.tobytes()).save(
        path, quality=-1, chroma=444
    ),
    "photo.avif": lambda path: pyvips.Image.new_from_array(RGB).heifsave(
        path, compression="av1", lossless=True, bitdepth=8
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_encoding_decodes_to_same_pixels(directory, name):
    WRITERS[name](directory / name)
    assert ImageFile.from_path(directory / name).size == (32, 48)
    assert np.abs(read_8bit_values(directory / name) - RGB).max() < (2.5 if name.endswith(("hif", "avif")) else 0.2)


@pytest.mark.parametrize(("kind", "stored"), [("unassalpha", 200), ("assocalpha", 100)])
def test_tiff_alpha_is_straight(directory, kind, stored):
    pixels = np.full((20, 20, 4), [stored] * 3 + [128], np.uint8)
    tifffile.imwrite(directory / "a.tif", pixels, photometric="rgb", extrasamples=[kind])
    assert np.array(open_single_output(directory))[40, 40] == pytest.approx([200, 200, 200, 128], abs=2)


def test_gray_transparency_key_becomes_alpha(directory):
    Image.fromarray(np.pad(np.full((12, 12), 200, np.uint8), 6)).save(directory / "a.png", transparency=0)
    assert np.array(open_single_output(directory).convert("RGBA"))[[0, 48], [0, 48], 3].tolist() == [0, 255]


def test_transparent_black_causes_no_fringe(directory):
    inside = np.hypot(*np.mgrid[-16:16, -16:16]) < 10
    Image.fromarray(np.where(inside[..., None], [240, 240, 240, 255], 0).astype(np.uint8)).save(directory / "a.png")
    laid = Image.alpha_composite(Image.new("RGBA", (128, 128), (240, 240, 240, 255)), open_single_output(directory))
    assert np.abs(np.array(laid)[..., :3].astype(int) - 240).max() <= 3


def test_upscaled_alpha_is_aligned(directory):
    alpha = np.pad(np.full((8, 8), 255, np.uint8), 8)
    Image.fromarray(np.dstack([RGB[:24, :24], alpha])).save(directory / "a.png")
    big = np.array(open_single_output(directory))[..., 3].astype(int)
    assert np.abs(big - big[::-1, ::-1]).max() <= 1 and (big[48, 48], big[0, 0]) == (255, 0)


def test_padded_icc_profile_is_trimmed(directory):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(RGB).save(directory / "a.jpg", icc_profile=profile + bytes(64))
    image = open_single_output(directory)
    assert np.array(image).shape == (128, 192, 3) and image.info["icc_profile"] == profile


def test_exif_adobe_rgb_marker_becomes_icc_profile(directory):
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {Tag.ColorSpace: 0xFFFF, ExifTags.IFD.Interop: {1: "R03"}}
    Image.fromarray(RGB).save(directory / "a.jpg", exif=exif)
    assert (
        open_single_output(directory, strip_metadata=True).info["icc_profile"]
        == (ASSETS / "adobe_rgb.icc").read_bytes()
    )


def test_cicp_is_kept_and_formats_without_it_are_rejected(directory):
    (info := PngImagePlugin.PngInfo()).add(b"cICP", codes := bytes([9, 16, 0, 1]))
    Image.fromarray(RGB).save(directory / "a.png", pnginfo=info)
    image = open_single_output(directory)
    assert np.array(image).shape == (128, 192, 3)
    assert (
        b"cICP" + codes + struct.pack(">I", zlib.crc32(b"cICP" + codes))
        in (directory.parent / "out/a.png").read_bytes()
    )
    with pytest.raises(SodaError, match=r"a\.png is in an HDR.*--format png"):
        upscale(directory, format="jpg")


def test_cmyk_goes_through_its_profile(directory):
    pyvips.Image.new_from_array(RGB, interpretation="srgb").icc_transform("cmyk", input_profile="srgb").jpegsave(
        directory / "a.jpg", Q=100
    )
    with Image.open(directory / "a.jpg") as file:
        profiles = io.BytesIO(file.info["icc_profile"]), ImageCms.createProfile("sRGB")
        flags = ImageCms.Flags.BLACKPOINTCOMPENSATION
        viewed = ImageCms.profileToProfile(file, *profiles, ImageCms.Intent.RELATIVE_COLORIMETRIC, "RGB", flags=flags)
    assert np.abs(read_8bit_values(directory / "a.jpg") - np.array(viewed)).mean() < 1.5


def write_tagged_jpeg(path):
    exif = Image.Exif()
    exif.update({Tag.Orientation: 6, Tag.Copyright: "Zoe", Tag.Model: "Q1"})
    exif[ExifTags.IFD.Exif], exif[ExifTags.IFD.GPSInfo] = {Tag.DateTimeOriginal: "2001:02:03 04:05:06"}, {1: "N"}
    xmp = b'<x:xmpmeta><rdf:Description tiff:Orientation="6" dc:title="Tide"/></x:xmpmeta>'
    Image.fromarray(RGB).save(path, exif=exif, xmp=xmp, dpi=(300, 300))
    image = pyvips.Image.new_from_buffer(path.read_bytes(), "").copy(xres=300 / 25.4, yres=300 / 25.4)
    record = b"\x1c\x02\x78\x00\x05Waves"
    image.set_type(
        pyvips.GValue.blob_type, "iptc-data", b"Photoshop 3.0\x008BIM\x04\x04\0\0" + struct.pack(">I", 10) + record
    )
    Image.new("RGB", (8, 8), "red").save(thumbnail := io.BytesIO(), "JPEG")
    image.set_type(pyvips.GValue.blob_type, "jpeg-thumbnail-data", thumbnail.getvalue())
    image.jpegsave(path)
    assert thumbnail.getvalue() in path.read_bytes()
    return thumbnail.getvalue()


@pytest.mark.parametrize("kind", ["png", "jpg", "tif", "webp"])
def test_metadata_survives_rotation_with_same_print_size(directory, kind):
    thumbnail = write_tagged_jpeg(directory / "a.jpg")
    image, content = (
        open_single_output(directory, format=kind, scale=2),
        (directory.parent / f"out/a.{kind}").read_bytes(),
    )
    exif = image.getexif()
    assert image.size == (64, 96) and exif.get(Tag.Orientation, 1) == 1
    assert (
        exif[Tag.Copyright] == "Zoe" and exif.get_ifd(ExifTags.IFD.Exif)[Tag.DateTimeOriginal] == "2001:02:03 04:05:06"
    )
    assert exif.get_ifd(ExifTags.IFD.GPSInfo)[1] == "N" and float(exif[Tag.XResolution]) == pytest.approx(600, abs=0.1)
    assert b"Tide" in image.info["xmp"] and b"Orientation" not in image.info["xmp"] and thumbnail not in content
    if kind in ("jpg", "tif"):
        assert IptcImagePlugin.getiptcinfo(image)[2, 120] == b"Waves"
    assert kind != "png" or b"Waves".hex() in image.text["Raw profile type iptc"]
    assert ImageFile.from_path(directory.parent / f"out/a.{kind}").camera == "Q1"


def test_stripping_leaves_no_metadata(directory):
    write_tagged_jpeg(directory / "a.jpg")
    image = open_single_output(directory, format="jpg", strip_metadata=True)
    assert not image.getexif() and "xmp" not in image.info and not IptcImagePlugin.getiptcinfo(image)
    assert image.size == (128, 192) and image.info["dpi"] == pytest.approx((1200, 1200), abs=1)


def test_rotated_heic_is_rotated_once_and_keeps_exif(directory):
    exif = Image.Exif()
    exif.update({Tag.Orientation: 6, Tag.Make: "Apple", Tag.Model: "iPhone 12"})
    pillow_heif.from_bytes("RGB", (48, 32), RGB.tobytes()).save(
        directory / "a.heic", quality=-1, chroma=444, exif=exif.tobytes()
    )
    assert np.abs(read_8bit_values(directory / "a.heic") - np.rot90(RGB, -1)).max() < 2.5
    assert ImageFile.from_path(directory / "a.heic").camera == "Apple iPhone 12"
    image = open_single_output(directory, format="jpg")
    assert image.size == (128, 192) and image.getexif()[Tag.Orientation] == 1


def write_dng(path):
    """A gray ramp behind a Bayer mosaic."""
    mosaic = np.tile(np.linspace(500, 30000, 96).astype(np.uint16), (64, 1))
    tags = [
        (50706, "B", 4, (1, 4, 0, 0)),
        (33421, "H", 2, (2, 2)),
        (33422, "B", 4, (0, 1, 1, 2)),
        (271, "s", 0, "Maker"),
    ]
    tags += [(272, "s", 0, "R1"), (50728, "2I", 3, (1, 1) * 3)]
    tifffile.imwrite(path, mosaic, photometric=32803, extratags=tags)


def test_raw_is_developed_to_sixteen_bits(directory):
    write_dng(directory / "a.dng")
    file = ImageFile.from_path(directory / "a.dng")
    pixels = file.decode_image().pixels
    assert (file.camera, file.size, pixels.shape, pixels.dtype) == ("Maker R1", (64, 96), (64, 96, 3), np.uint16)
    assert (np.diff(pixels[32, 4:80:8, 1].astype(int)) > 0).all() and np.ptp(pixels[32, 40].astype(int)) < 1500


def test_missing_extra_error_has_install_command(directory, monkeypatch):
    write_dng(directory / "a.pef")
    monkeypatch.setitem(sys.modules, "rawpy", None)
    with pytest.raises(SodaError, match=r"a\.pef.*pip install '\.\[raw\]'"):
        upscale(directory)


@pytest.mark.parametrize("name", ["a.tif", "a.gif", "a.png", "a.webp"])
def test_pages_and_frames_after_the_first_are_mentioned(directory, name):
    Image.fromarray(RGB).save(directory / name, save_all=True, append_images=[Image.fromarray(255 - RGB)])
    assert f"{name}: only the first of 2 pages or frames was used" in upscale(directory, format="tif").summary()
    assert np.abs(read_8bit_values(directory / name) - RGB).mean() < 8


def test_truncated_jpeg_is_skipped_and_stray_bytes_are_accepted(directory):
    data = cv2.imencode(".jpg", RGB)[1].tobytes()
    (directory / "cut.jpg").write_bytes(data[:-200] + b"\xff\xd9")
    (directory / "stray.jpg").write_bytes(data.replace(b"\xff\xc0", b"\0\0\0\xff\xc0", 1))
    result = upscale(directory)
    assert [path.name for path in result.outputs] == ["stray.jpg"] and "cut.jpg" in result.skipped[0]


def test_out_of_range_float_values_are_rejected(directory):
    tifffile.imwrite(directory / "a.tif", RGB.astype(np.float32), photometric="rgb")
    with pytest.raises(SodaError, match=r"a\.tif.*not from 0 to 1"):
        upscale(directory)


def test_an_unreadable_input_is_still_never_overwritten(directory):
    Image.fromarray(RGB).save(directory / "a.jpg")
    (directory / "a.png").write_bytes(b"precious, and damaged")
    with pytest.raises(SodaError, match=r"a\.png is one of the inputs"):
        sodasr_plugin.upscale(STARTER, directory, directory, overwrite=True)
    assert (directory / "a.png").read_bytes() == b"precious, and damaged"


def test_unusual_file_names(tmp_path):
    (directory := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    for name in ("写" * 82 + ".jpg", "写" * 82 + ".bmp"):
        Image.fromarray(RGB).save(directory / name)
    assert (
        len(set(sodasr_plugin.upscale(STARTER, directory, "out ").outputs.values()))
        == len(list(tmp_path.glob("out /*.png")))
        == 2
    )
    assert sodasr_plugin.adapt(STARTER, directory, "run ", iters=1).report.parent.name == "run "


def test_an_unexpected_exception_skips_only_that_file(directory, monkeypatch):
    for name in ("a.bmp", "b.png"):
        Image.fromarray(RGB).save(directory / name)
    monkeypatch.setitem(decoders.DECODERS, formats.BMP, lambda _: 1 / 0)
    result = upscale(directory)
    assert [path.name for path in result.outputs] == ["b.png"] and "a.bmp" in result.skipped[0]


def test_full_disk_leaves_no_partial_output(directory, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Image.fromarray(RGB).save(directory / "a.png")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(SodaError, match=r"cannot write .*a\.png: No space"):
        upscale(directory)
    assert os.listdir(directory.parent / "out") == [".sodasr"]


def test_upscale_resumes_and_excludes_own_outputs(directory):
    (directory / "day").mkdir()
    Image.fromarray(RGB).save(directory / "day/a.jpg")
    first = sodasr_plugin.upscale(STARTER, directory, directory / "big").outputs
    assert first == {directory / "day/a.jpg": directory / "big/day/a.png"}
    made = (directory / "big/day/a.png").stat().st_mtime_ns
    Image.fromarray(RGB).save(directory / "b.jpg")
    assert list(sodasr_plugin.upscale(STARTER, directory, directory / "big").outputs) == [directory / "b.jpg"]
    again = sodasr_plugin.upscale(STARTER, directory, directory / "big", recursive=True)
    assert (len(again.outputs), again.written, (directory / "big/day/a.png").stat().st_mtime_ns) == (2, 0, made)
    assert len(sodasr_plugin.upscale(STARTER, directory, directory, recursive=True).outputs) == 2
    assert sodasr_plugin.upscale(STARTER, directory, directory, recursive=True).written == 0
    with pytest.raises(SodaError, match="other settings"):
        sodasr_plugin.upscale(STARTER, directory, directory / "big", scale=2)
    Image.fromarray(255 - RGB).save(directory / "b.jpg")
    replaced = sodasr_plugin.upscale(STARTER, directory, directory / "big")
    assert list(replaced.outputs.values()) == [directory / "big/b_2.png"] and "b.png: kept from" in replaced.summary()


def test_single_image_to_named_file_at_any_scale(tmp_path):
    sodasr_plugin.upscale(STARTER, LQ_DIRECTORY / "coffee.png", "one.jpg", scale=2, quality=98)
    sodasr_plugin.upscale(STARTER, LQ_DIRECTORY / "coffee.png", "four.png")
    assert sorted(os.listdir()) == ["four.png", "one.jpg"] and Image.open("one.jpg").format == "JPEG"
    halved = Image.open("four.png").resize((288, 192), Image.Resampling.LANCZOS)
    assert np.abs(np.array(Image.open("one.jpg"), int) - halved).mean() < 1.2


def test_unsupported_tiff_compression_is_reported(directory):
    Image.fromarray(RGB).save(directory / "a.tif", compression="zstd")
    with pytest.raises(SodaError, match=r"(?i)a\.tif.*(zstd|compression)"):
        upscale(directory)


def test_concurrent_decoders_each_detect_their_own_truncation(directory):
    data = cv2.imencode(".jpg", RGB)[1].tobytes()
    (directory / "cut.jpg").write_bytes(data[:-200] + b"\xff\xd9")
    (directory / "stray.jpg").write_bytes(data.replace(b"\xff\xc0", b"\0\0\0\xff\xc0", 1))

    def is_decodable(name):
        try:
            return ImageFile.from_path(directory / name).decode_image() is not None
        except SodaError:
            return False

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(is_decodable, ["cut.jpg", "stray.jpg"] * 200)) == [False, True] * 200


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("band_count", [1, 2, 3, 4])
@pytest.mark.parametrize("strip_bytes", [1, 500, 2**21])
def test_png_strips_decode_to_the_same_pixels(monkeypatch, dtype, band_count, strip_bytes):
    monkeypatch.setattr(png_encoder, "_STRIP_BYTES", strip_bytes)
    pixels = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=(37, 23, band_count), dtype=dtype)
    png_encoder.encode_png(file := io.BytesIO(), pyvips.Image.new_from_array(pixels), [])
    decoded = pyvips.Image.pngload_buffer(file.getvalue(), fail_on="warning").numpy()
    assert np.array_equal(np.atleast_3d(decoded), pixels)
    stream = b"".join(data for _, data in png_chunks.read_chunks(file, (b"IDAT",), header_only=False))
    assert len(zlib.decompress(stream)) == pixels.nbytes + len(pixels)  # It verifies the Adler-32 checksum.


def test_a_windows_junction_to_a_parent_is_not_followed(directory, monkeypatch):
    Image.fromarray(RGB).save(directory / "a.png")
    (directory / "junction").symlink_to(directory, target_is_directory=True)
    monkeypatch.setattr(Path, "is_junction", Path.is_symlink)
    monkeypatch.setattr(Path, "is_symlink", lambda _: False)
    assert [file.path.name for file in index_images(directory, recursive=True).files] == ["a.png"]
