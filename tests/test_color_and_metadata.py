"""Outputs look like their inputs, keep or report their metadata, and contain no other image."""

import base64
import io
import struct

import numpy as np
import pillow_heif
import pytest
import pyvips
import tifffile
import tifftools
from PIL import ExifTags, Image, IptcImagePlugin, PngImagePlugin
from support import LQ_DIRECTORY, save_nearest_neighbor_network

import sodasr_plugin
from sodasr_plugin.errors import SodaError
from sodasr_plugin.media.reader import ImageFile

RGB = np.array(Image.open(LQ_DIRECTORY / "astronaut.png"))[20:52, 30:78]
Tag = ExifTags.Base


@pytest.fixture
def upscale(tmp_path):
    checkpoint = save_nearest_neighbor_network(tmp_path / "nearest.pth")
    return lambda *args, **keywords: sodasr_plugin.upscale(checkpoint, *args, precision="fp32", **keywords)


def decode_file(tmp_path, name):
    return ImageFile.from_path(tmp_path / name).decode_image()


def encode_jpeg(**settings):
    Image.fromarray(RGB).save(file := io.BytesIO(), "JPEG", **settings)
    return file.getvalue()


def make_xmp(attributes="", elements=""):
    namespaces = {
        "dc": "http://purl.org/dc/elements/1.1/",
        "tiff": "http://ns.adobe.com/tiff/1.0/",
        "GPano": "http://ns.google.com/photos/1.0/panorama/",
        "GImage": "http://ns.google.com/photos/1.0/image/",
        "GCamera": "http://ns.google.com/photos/1.0/camera/",
        "hdrgm": "http://ns.adobe.com/hdr-gain-map/1.0/",
    }
    declarations = " ".join(
        f'xmlns:{prefix}="{uri}"' for prefix, uri in namespaces.items() if f"{prefix}:" in attributes + elements
    )
    return (
        '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
        f"<rdf:Description {declarations} {attributes}>{elements}</rdf:Description></rdf:RDF></x:xmpmeta>"
    ).encode()


@pytest.mark.parametrize("output_format", ["jpg", "png", "tif", "webp"])
def test_embedded_previews_never_reach_an_output(tmp_path, upscale, output_format):
    preview, exif = encode_jpeg(quality=30), Image.Exif()
    exif.update({Tag.Artist: "Ada", ExifTags.IFD.Exif: {Tag.MakerNote: b"MAKER" + preview, Tag.UserComment: preview}})
    xmp = make_xmp(f'GImage:Data="{base64.b64encode(preview).decode()}" dc:source="kept"')
    (tmp_path / "a.jpg").write_bytes(encode_jpeg(exif=exif, xmp=xmp))
    result = upscale("a.jpg", f"b.{output_format}")
    metadata = decode_file(tmp_path, result.out.name).metadata
    assert preview[-200:] not in result.out.read_bytes() and b"GImage:Data" not in metadata.xmp
    assert b"kept" in metadata.xmp and b"Ada" in metadata.exif and "MakerNote" in result.summary()


def test_motion_video_and_gain_map_are_reported_and_no_longer_declared(tmp_path, upscale):
    xmp = make_xmp('GCamera:MicroVideo="1" GCamera:MicroVideoOffset="24" hdrgm:Version="1.0" dc:source="kept"')
    (tmp_path / "a.jpg").write_bytes(encode_jpeg(xmp=xmp) + b"\0\0\0\x18ftypmp42" + bytes(12))
    summary, output_xmp = upscale("a.jpg", "b.jpg").summary(), Image.open("b.jpg").info["xmp"]
    assert "gain map" in summary and "motion photo" in summary
    assert b"kept" in output_xmp and b"MicroVideo" not in output_xmp and b"hdrgm:Version" not in output_xmp


def test_mpo_becomes_jpeg_with_a_note():
    Image.fromarray(RGB).save("a.mpo", save_all=True, append_images=[Image.fromarray(255 - RGB)])
    result = sodasr_plugin.enhance("a.mpo", "out", model="starter", iters=1)
    assert [path.name for path in result.outputs.values()] == ["a.jpg"] and "only the first" in result.summary()


def test_large_xmp_survives_jpeg_and_its_dimensions_are_scaled(tmp_path, upscale):
    keywords = "".join(f"<rdf:li>keyword number {index}</rdf:li>" for index in range(3000))
    xmp = make_xmp(
        'tiff:ImageWidth="48" GPano:FullPanoHeightPixels="32"',
        f"<dc:subject><rdf:Bag>{keywords}</rdf:Bag></dc:subject>",
    )
    Image.fromarray(RGB).save("a.webp", xmp=xmp)
    upscale("a.webp", "b.jpg")
    output = decode_file(tmp_path, "b.jpg").metadata.xmp
    assert output.count(b"keyword number") == 3000 and b'ImageWidth="96"' in output and b'HeightPixels="64"' in output


def test_png_text_and_gamma_are_kept(upscale):
    info = PngImagePlugin.PngInfo()
    info.add_text("Copyright", "© José")
    info.add(b"gAMA", struct.pack(">I", 100000))
    Image.fromarray(RGB).save("a.png", pnginfo=info)
    png, jpeg = (Image.open(upscale("a.png", name).out) for name in ("b.png", "b.jpg"))
    assert (png.text["Copyright"], png.info["gamma"]) == ("© José", 1)
    assert "© José".encode() in jpeg.info["xmp"] and jpeg.info["icc_profile"]


def test_iptc_in_a_named_photoshop_resource_is_kept(tmp_path, upscale):
    record = b"\x1c\x02\x78\x00\x07Caption"
    payload = b"Photoshop 3.0\08BIM\x04\x04\x04IPTC\0" + struct.pack(">I", len(record)) + record
    (tmp_path / "a.jpg").write_bytes(
        b"\xff\xd8\xff\xed" + struct.pack(">H", len(payload) + 2) + payload + encode_jpeg()[2:]
    )
    assert IptcImagePlugin.getiptcinfo(Image.open(upscale("a.jpg", "b.jpg").out))[2, 120] == b"Caption"


def test_tiff_keeps_exif_text_and_adobe_rgb_marker(tmp_path, upscale):
    exif = Image.Exif()
    exif.update({Tag.Model: "iPhone SE (2nd generation)", ExifTags.IFD.Exif: {ExifTags.IFD.Interop: {1: "R03"}}})
    Image.fromarray(RGB).save("a.jpg", exif=exif)
    content = tifftools.read_tiff(upscale("a.jpg", "b.tif").out)
    assert ImageFile.from_path(tmp_path / "b.tif").camera == "iPhone SE (2nd generation)"
    assert b"R03" in decode_file(tmp_path, "b.tif").metadata.exif
    tifffile.imwrite("c.tif", RGB, photometric="rgb", extratags=[(Tag.Copyright, "s", 0, "© José".encode())])
    assert (
        "© José".encode() in upscale("c.tif", "d.jpg").out.read_bytes()
        and Tag.InterColorProfile in content["ifds"][0]["tags"]
    )


@pytest.mark.parametrize(("level", "expected"), [(0.02, 39), (0.18, 118)])
def test_raw_keeps_its_exposure_and_default_crop(tmp_path, level, expected):
    tags = [
        (50706, "B", 4, (1, 4, 0, 0)),
        (33421, "H", 2, (2, 2)),
        (33422, "B", 4, (0, 1, 1, 2)),
        (50717, "I", 1, 65535),
    ]
    tags += [(50728, "2I", 3, (1, 1) * 3), (50719, "I", 2, (4, 4)), (50720, "I", 2, (88, 56)), (271, "s", 0, "Maker")]
    tifffile.imwrite("a.dng", np.full((64, 96), level * 65535, np.uint16), photometric=32803, extratags=tags)
    pixels = decode_file(tmp_path, "a.dng").pixels
    assert pixels.mean() / 257 == pytest.approx(expected, abs=2)
    assert pixels.shape[:2] == ImageFile.from_path(tmp_path / "a.dng").size == (56, 88)


def test_avif_with_alpha_or_wide_color_becomes_png(tmp_path):
    (tmp_path / "in").mkdir()
    Image.fromarray(np.dstack([RGB, np.full((32, 48), 128, np.uint8)])).save("in/alpha.avif")
    Image.fromarray(RGB).save(file := io.BytesIO(), "AVIF")
    start = file.getvalue().index(b"nclx") + 4
    (tmp_path / "in/pq.avif").write_bytes(
        file.getvalue()[:start] + struct.pack(">HH", 9, 16) + file.getvalue()[start + 4 :]
    )
    sodasr_plugin.enhance("in", "out", model="starter", iters=1)
    assert (
        Image.open("out/alpha.png").mode == "RGBA" and b"cICP\x09\x10\x00\x01" in (tmp_path / "out/pq.png").read_bytes()
    )


def test_heic_alpha_is_unpremultiplied_and_ten_bit_white_is_white(tmp_path):
    pixels = np.full((32, 32, 4), (100, 100, 100, 128), np.uint8)
    pillow_heif.from_bytes("RGBa", (32, 32), pixels.tobytes()).save("a.heic", quality=-1, chroma=444)
    assert decode_file(tmp_path, "a.heic").pixels[16, 16] == pytest.approx([200] * 3, abs=3)
    pillow_heif.from_bytes("RGB;16", (32, 32), b"\xff" * 6144).save("b.heic", quality=-1, chroma=444)
    assert decode_file(tmp_path, "b.heic").pixels.min() == 65535


def test_unspecified_tiff_extra_sample_is_not_alpha(tmp_path):
    tifffile.imwrite(
        "a.tif", np.dstack([RGB, np.zeros((32, 48), np.uint8)]), photometric="rgb", extrasamples=["unspecified"]
    )
    image = decode_file(tmp_path, "a.tif")
    assert image.alpha is None and np.array_equal(image.pixels, RGB)


def test_tiff_strip_above_50_megabytes_is_read(tmp_path):
    tifffile.imwrite("a.tif", np.full((4300, 4300, 3), 7, np.uint8), compression="zlib", rowsperstrip=4300)
    assert decode_file(tmp_path, "a.tif").pixels[-1, -1, 0] == 7


def test_nan_pixel_is_rejected(upscale):
    pixels = (RGB / 255).astype(np.float32)
    pixels[3, 4, 1] = np.nan
    tifffile.imwrite("a.tif", pixels, photometric="rgb")
    with pytest.raises(SodaError, match=r"a\.tif.*NaN"):
        upscale("a.tif", "out")


def test_alpha_follows_each_axis_after_rounding(upscale):
    pixels = np.full((5, 600, 4), 255, np.uint8)
    pixels[:, 500:, 3] = 0
    Image.fromarray(pixels).save("a.png")
    assert (np.array(Image.open(upscale("a.png", "b.png", scale=1.5).out))[4, :, 3] > 127).sum() == 750


def test_jpeg_subsampling_follows_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[Tag.Orientation] = 6
    (tmp_path / "a.jpg").write_bytes(encode_jpeg(subsampling=1, exif=exif))
    pyvips.Image.new_from_array(RGB).jpegsave("b.jpg", subsample_mode="off")
    rotated, full = (ImageFile.from_path(tmp_path / name).read_jpeg_settings() for name in ("a.jpg", "b.jpg"))
    assert (rotated.subsampling, rotated.transposed, full.subsampling, full.transposed) == (1, True, 0, False)
