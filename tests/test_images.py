"""Photos as people hold them, through the reader, the datasets and `upscale`."""

import gc
import shutil
import struct
import tracemalloc
import zlib

import cv2
import lmdb
import numpy as np
import pytest
import torch
from basicsr.data import build_dataloader, build_dataset
from PIL import Image, ImageCms, ImageOps
from support import GT_DIRECTORY, LQ_DIRECTORY, STARTER, get_trained_network, make_arch_config, save_checkpoint

import sodasr_plugin
from sodasr_plugin.data.datasets import SampleKey
from sodasr_plugin.data.image_cache import ImageCache
from sodasr_plugin.errors import SodaError
from sodasr_plugin.media.index import index_images
from sodasr_plugin.media.reader import ImageFile

RGB = np.array(Image.open(LQ_DIRECTORY / "astronaut.png"))[20:52, 30:78]


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def make_dataset(root, **changes):
    return build_dataset(
        {"name": "photos", "type": "UnlabeledImageDataset", "dataroot_lq": str(root), "phase": "train", **changes}
    )


def upscale(directory, checkpoint=STARTER, **keywords):
    return sodasr_plugin.upscale(checkpoint, directory, directory.parent / "out", **keywords)


def upscale_single_image(directory, **keywords):
    (path,) = upscale(directory, **keywords).outputs.values()
    return path


def downsample_array(pixels, scale=4):
    return cv2.resize(pixels, None, fx=1 / scale, fy=1 / scale, interpolation=cv2.INTER_AREA).astype(float)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(directory, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = Image.fromarray(RGB)
    lossless = {"jpg": {"quality": 100, "subsampling": 0}, "webp": {"lossless": True}}
    stored.save(path := directory / f"a.{suffix}", exif=exif, **lossless.get(suffix, {}))
    reference = Image.fromarray(RGB)
    reference.info["exif"] = exif.tobytes()
    expected = np.array(ImageOps.exif_transpose(reference))
    file = ImageFile.from_path(path)
    assert file.size == expected.shape[:2]
    assert np.abs(file.decode_image().pixels.astype(int) - expected).max() <= (4 if suffix == "jpg" else 0)


def test_sixteen_bits_survive_rotation_training_and_upscaling(directory):
    deep = RGB.astype(np.uint16) * 256 + 77
    exif = Image.Exif()
    exif[0x0112] = 6
    data = cv2.imencode(".png", deep[..., ::-1])[1].tobytes()
    chunk = b"eXIf" + exif.tobytes()[6:]
    (directory / "a.png").write_bytes(
        data[:33] + struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:]
    )
    assert np.array_equal(ImageFile.from_path(directory / "a.png").decode_image().pixels, np.rot90(deep, -1))
    assert set(((make_dataset(directory)[0]["lq"] * 65535).round() % 256).unique().tolist()) == {77}
    output = cv2.imread(str(upscale_single_image(directory)), cv2.IMREAD_UNCHANGED)
    assert (output.dtype, output.shape) == (np.uint16, (192, 128, 3))
    assert len(np.unique(output)) > 5000
    assert np.abs(downsample_array(output)[..., ::-1] - np.rot90(deep, -1)).mean() < 4 * 256


@pytest.mark.parametrize("mode", ["L", "P", "CMYK", "1", "LA"])
def test_other_color_modes(directory, mode):
    image = Image.fromarray(RGB).convert(mode)
    image.save(path := directory / ("a.jpg" if mode == "CMYK" else "a.png"), quality=100)
    assert np.abs(ImageFile.from_path(path).decode_image().pixels - np.array(image.convert("RGB"), int)).mean() < 2


def test_gray_input_gives_gray_output(directory):
    Image.fromarray(RGB).convert("L").save(directory / "a.png")
    assert make_dataset(directory)[0]["lq"].shape == (3, 24, 24)
    output = Image.open(upscale_single_image(directory))
    assert output.mode == "L"
    assert np.abs(downsample_array(np.array(output)) - np.array(Image.open(directory / "a.png"))).mean() < 4


def test_one_channel_network_keeps_chroma(directory):
    Image.fromarray(RGB).save(directory / "a.png")
    checkpoint = save_checkpoint(
        get_trained_network(make_arch_config("MSRResNet", 3, 1)), directory.parent / "gray.pth"
    )
    assert (
        np.abs(
            downsample_array(np.array(Image.open(upscale_single_image(directory, checkpoint=checkpoint))), 3) - RGB
        ).mean()
        < 5
    )


def test_alpha_and_profile_survive(directory):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    alpha = np.zeros((32, 48), np.uint8)
    alpha[:, 24:] = 200
    Image.fromarray(np.dstack([RGB, alpha])).save(directory / "a.png", icc_profile=profile)
    output = Image.open(upscale_single_image(directory))
    assert output.info["icc_profile"] == profile
    assert np.array(output)[60, [10, 180], 3].tolist() == [0, 200]
    assert np.abs(downsample_array(np.array(output))[:, 26:, :3] - RGB[:, 26:]).mean() < 4


def test_transparent_pixels_are_not_trained_on(directory):
    y, x = np.mgrid[:100, :140]
    visible = np.hypot(y - 50, x - 60) < 45
    Image.fromarray(np.where(visible[..., None], [9, 9, 9, 255], [255, 0, 255, 0]).astype(np.uint8)).save(
        directory / "a.png"
    )
    images = make_dataset(directory, scale=4)
    for index in range(50):
        item = images[SampleKey(0, index)]
        assert max(item["lq"].max(), item["hr_patch"].max()) == pytest.approx(9 / 255)


def test_other_files_are_ignored_and_damaged_ones_named(directory):
    Image.fromarray(RGB).save(directory / "Zoë's 写真.JPG")
    Image.fromarray(RGB[:9, :9]).save(directory / "tiny.png")
    for name in ("notes.txt", ".DS_Store", "._a.jpg", "empty.png", "raw.NEF"):
        (directory / name).write_bytes(b"")
    for suffix in ("png", "jpg"):
        Image.open(LQ_DIRECTORY / "coffee.png").save(path := directory / f"cut.{suffix}")
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    cache, result = make_dataset(directory).images.cache, upscale(directory)

    def get_file_names(lines):
        return sorted(line.removeprefix(f"{directory}/").split()[0] for line in lines)

    assert cache.used == 1
    assert get_file_names(cache.skipped) == ["cut.jpg", "cut.png", "empty.png", "raw.NEF", "tiny.png"]
    assert get_file_names(result.skipped) == ["cut.jpg", "cut.png", "empty.png", "raw.NEF"]
    assert sorted(path.name for path in result.outputs.values()) == ["Zoë's 写真.png", "tiny.png"]
    assert Image.open(directory.parent / "out/tiny.png").size == (36, 36)


def test_image_smaller_than_patch_is_padded(directory):
    Image.fromarray(RGB[:20, :17]).save(directory / "a.png")
    item = make_dataset(directory, lq_size=48, scale=2)[0]
    assert (item["lq"].shape, item["hr_patch"].shape) == ((3, 48, 48), (3, 96, 96))
    assert np.array_equal((item["lq"][:, :20, :17] * 255).round().permute(1, 2, 0), RGB[:20, :17])


def test_inputs_with_one_stem_each_get_an_output(directory):
    for level, name in enumerate(["a.png", "a.bmp", "A.tif", "a.png.bmp"]):
        Image.new("RGB", (16, 16), (50 + 50 * level,) * 3).save(directory / name)
    outputs = upscale(directory).outputs
    assert len({path.name.lower() for path in outputs.values()}) == 4
    for source, output in outputs.items():
        assert np.mean(Image.open(output)) == pytest.approx(np.mean(Image.open(source)), abs=3)


def test_existing_output_is_not_overwritten(directory):
    Image.fromarray(RGB).save(directory / "a.png")
    with pytest.raises(SodaError, match=r"a\.png is one of the inputs"):
        sodasr_plugin.upscale(STARTER, directory, directory, overwrite=True)
    output = upscale_single_image(directory)
    output.write_bytes(b"mine")
    shutil.rmtree(output.parent / ".sodasr")
    with pytest.raises(SodaError, match="--overwrite"):
        upscale(directory)
    assert output.read_bytes() == b"mine"
    assert Image.open(upscale_single_image(directory, overwrite=True)).size == (192, 128)
    assert output.with_name("a.backup.png").read_bytes() == b"mine"


@pytest.mark.parametrize(
    ("size", "message"), [(17_000, "260 megapixels"), (60_000, "260 megapixels"), (9_000, "1000 megapixels")]
)
def test_size_limits_are_checked_on_the_header(directory, size, message):
    data = bytearray(cv2.imencode(".png", RGB)[1])
    data[16:24] = struct.pack(">II", size, size)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (directory / "huge.png").write_bytes(data)
    with pytest.raises(SodaError, match=rf"huge.png.*limit of {message}"):
        upscale(directory)


def test_large_directory_is_sampled_within_budget(directory):
    for index in range(30):
        Image.new("L", (1024, 1024), index).save(directory / f"{index}.png")
    cache = ImageCache(index_images(directory), megapixels=1.1)
    assert (cache.found, cache.used) == (30, 5)
    assert sum(tile.pixels.size for tile in cache.regions) < 1.4e6


def test_lmdb_matches_directory(tmp_path):
    with lmdb.open(str(tmp_path / "photos.lmdb")) as database, database.begin(write=True) as transaction:
        for path in LQ_DIRECTORY.iterdir():
            transaction.put(path.stem.encode(), path.read_bytes())
    packed = make_dataset(tmp_path / "photos.lmdb", io_backend={"type": "lmdb"})
    whole = [make_dataset(tmp_path / "photos.lmdb", phase="val") for _ in range(2)]
    assert torch.equal(packed[SampleKey(1, 2)]["lq"], make_dataset(LQ_DIRECTORY)[SampleKey(1, 2)]["lq"])
    assert torch.equal(whole[1][3]["lq"], make_dataset(LQ_DIRECTORY, phase="val")[3]["lq"])


def test_gt_is_never_opened():
    assert make_dataset(LQ_DIRECTORY, dataroot_gt="/no/such/directory")[0].keys() == {
        "lq",
        "hr_patch",
        "group",
        "lq_path",
    }


def test_workers_give_new_crops_in_every_epoch():
    block = {"phase": "train", "batch_size_per_gpu": 4, "num_worker_per_gpu": 1}
    loader = build_dataloader(make_dataset(LQ_DIRECTORY), block, num_gpu=0, sampler=range(4), seed=0)
    first, second = (next(iter(loader))["lq"] for _ in range(2))
    assert not torch.equal(first, second)


def test_pairs_match_by_name_and_size(directory):
    def load_pairs(scale):
        return make_dataset(
            directory, type="PairedPhotoDataset", phase="val", dataroot_gt=str(GT_DIRECTORY), scale=scale
        )

    Image.open(LQ_DIRECTORY / "coffee.png").save(directory / "coffee_x4.bmp")
    assert np.array_equal(
        (load_pairs(4)[0]["gt"] * 255).round().permute(1, 2, 0), Image.open(GT_DIRECTORY / "coffee.png")
    )
    with pytest.raises(SodaError, match=r"coffee\.png \(576x384\) is not 2 times"):
        load_pairs(2)
    Image.fromarray(RGB).save(directory / "stray.png")
    with pytest.raises(SodaError, match=r"stray\.png has 0 files of its name"):
        load_pairs(4)


def test_many_small_photos_stay_within_the_budget(directory):
    for index in range(60):
        Image.new("L", (100, 100), index).save(directory / f"{index}.png")
    assert ImageCache(index_images(directory), megapixels=0.1).pixel_count == 100_000


def test_index_holds_no_metadata(directory):
    for position in range(20):
        Image.fromarray(RGB).save(directory / f"{position}.jpg", icc_profile=bytes(500_000))
    tracemalloc.start()
    index = index_images(directory)
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(index.files) == 20 and held < 500_000


def test_modified_image_is_decoded_again(directory):
    Image.fromarray(RGB).save(directory / "a.bmp")
    held = make_dataset(directory)
    Image.fromarray(255 - RGB).save(directory / "a.bmp")
    assert (make_dataset(directory).images.cache.regions[0].pixels == 255 - held.images.cache.regions[0].pixels).all()
