"""Sharp images of many kinds of content, none of which the estimator was trained on.

They are drawn here with other tools and fonts than the training set's, or come from Python's packages and these:

    apt-get install plasma-workspace-wallpapers mate-backgrounds palapeli-data opencv-doc fonts-lato
"""

import inspect
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path

import matplotlib
import numpy as np
import skimage.data
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFilter, ImageFont

IMAGE_SIZE = 384
_OPENCV = "doc/opencv-doc/examples/data"
Images = Iterator[Image.Image]


def _crop_squares(image: Image.Image, height: int) -> Images:
    """Yield up to two central squares of the image, after resizing it to `height`."""
    image = image.convert("RGB")
    factor = min(1, height / min(image.size))
    image = image.resize((round(image.width * factor), round(image.height * factor)), Image.Resampling.LANCZOS)
    count, top = min(2, image.width // IMAGE_SIZE), (image.height - IMAGE_SIZE) // 2
    for index in range(count):
        left = (image.width - count * IMAGE_SIZE) // 2 + index * IMAGE_SIZE
        yield image.crop((left, top, left + IMAGE_SIZE, top + IMAGE_SIZE))


def _make_file_loader(*patterns: str, height: int = 520) -> Callable[[Path], Images]:
    def load_images(share_directory: Path) -> Images:
        for pattern in patterns:
            if not (paths := list(share_directory.glob(pattern))):
                raise SystemExit(f"there is no {share_directory / pattern}.\n{__doc__}")
            yield from _crop_squares(Image.open(max(paths, key=lambda path: path.stat().st_size)), height)

    return load_images


def _make_wallpaper_loader(*names: str) -> Callable[[Path], Images]:
    return _make_file_loader(*(f"wallpapers/{name}/contents/images/*" for name in names))


def _load_font(size: int, face: str) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(next(Path("/usr/share/fonts").glob(f"*/lato/Lato-{face}.ttf")), size)


def draw_text(_: Path) -> Images:
    prose = " ".join(inspect.getsource(textwrap).split())
    for index, (size, face) in enumerate([(18, "Regular"), (24, "Bold"), (30, "Regular"), (40, "Italic")] * 2):
        image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), "white")
        lines = textwrap.wrap(prose[1500 * index :], 2 * IMAGE_SIZE // size)[:30]
        ImageDraw.Draw(image).multiline_text(
            (8, 4), "\n".join(lines), "black", _load_font(size, face), spacing=size // 2
        )
        yield image


def draw_scans(share_directory: Path) -> Images:
    yield from _make_file_loader(f"{_OPENCV}/sudoku.png", f"{_OPENCV}/digits.png", height=700)(share_directory)
    rng = np.random.default_rng(0)
    for image in list(draw_text(share_directory))[:5]:
        tilted = np.array(image.rotate(rng.uniform(-4, 4), Image.Resampling.BICUBIC, fillcolor="white"), float)
        paper = np.linspace(rng.uniform(0.7, 0.9), 0.9, IMAGE_SIZE)[:, None, None] * np.array([1, 0.97, 0.9])
        yield Image.fromarray(
            (20 + tilted * paper + rng.normal(0, 2, (IMAGE_SIZE, IMAGE_SIZE, 1))).clip(0, 255).astype(np.uint8)
        )


def draw_soft_scans(_: Path) -> Images:
    """Large print whose ground truth has reduced contrast, slight blur and slight noise."""
    rng, prose = np.random.default_rng(0), " ".join(inspect.getsource(textwrap).split())
    for index, size in enumerate((48, 60, 72, 84) * 2):
        image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), (225, 222, 215))
        text = "\n".join(textwrap.wrap(prose[300 * index :], 2 * IMAGE_SIZE // size)[:9])
        ImageDraw.Draw(image).multiline_text((6, 0), text, (70, 70, 75), ImageFont.load_default(size))
        pixels = np.array(image.filter(ImageFilter.GaussianBlur(1.3)), float)
        yield Image.fromarray((pixels + rng.normal(0, 2, pixels.shape)).clip(0, 255).round().astype(np.uint8))


def draw_dense_shapes(_: Path) -> Images:
    """Overlapping discs, so dense that few blocks are flat."""
    rng = np.random.default_rng(0)
    for _index in range(6):
        image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), "gray")
        for radius in np.minimum(3 / rng.random(6000) ** 0.5, 70):
            color = tuple((rng.uniform(30, 220) + rng.normal(0, 20, 3)).clip(0, 255).astype(int).tolist())
            ImageDraw.Draw(image).circle(rng.uniform(0, IMAGE_SIZE, 2).tolist(), radius, color)
        yield image


def draw_screens(_: Path) -> Images:
    code = inspect.getsource(Path).splitlines()
    for index in range(8):
        back, panel, ink = (("#1e2127", "#333944", "#d8dee9"), ("#ffffff", "#e4e8ee", "#203050"))[index % 2]
        draw, size = ImageDraw.Draw(image := Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), back)), 16 + 2 * index
        draw.rectangle((0, 0, 90, IMAGE_SIZE), panel)
        for row, line in enumerate(code[30 * index :][:16]):
            top = 8 + row * size * 3 // 2
            draw.rounded_rectangle((10, top, 80, top + size), 4, "#3b82f6" if row % 3 else back, "#808080")
            draw.text((100, top), line.strip(), ink if row % 4 else "#d9534f", _load_font(size, "Regular"))
        yield image


def _render_plots(draw: Callable[..., object]) -> Images:
    for index in range(8):
        figure = Figure((4, 4), IMAGE_SIZE / 4, layout="constrained")
        draw(figure.subplots(), np.random.default_rng(index), index)
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        yield Image.fromarray(np.asarray(canvas.buffer_rgba())[..., :3])


def draw_charts(_: Path) -> Images:
    def draw_axes(axes: Axes, rng: np.random.Generator, index: int) -> None:
        data = rng.normal(size=(60, 3))
        [lambda: axes.plot(data.cumsum(0)), lambda: axes.hist(data), lambda: axes.scatter(*data.T[:2])][index % 3]()
        axes.set(title=f"Quarter {index}", xlabel="Days since launch", ylabel="Change")
        axes.grid(index % 2 == 0)

    return _render_plots(draw_axes)


def draw_line_art(_: Path) -> Images:
    def draw_axes(axes: Axes, rng: np.random.Generator, index: int) -> None:
        heights = np.fft.irfft2(rng.normal(size=(5, 4)) + 1j * rng.normal(size=(5, 4)), (200, 200))
        axes.contour(heights, 5 + index, colors="black", linewidths=1 + index % 3 / 2)
        axes.set_axis_off()

    return _render_plots(draw_axes)


def load_faces(share_directory: Path) -> Images:
    for image in (
        Image.fromarray(skimage.data.astronaut()),
        Image.open(Path(matplotlib.get_data_path(), "sample_data/grace_hopper.jpg")),
    ):
        yield from _crop_squares(image, IMAGE_SIZE + 8)
    yield from _make_file_loader(
        *(f"{_OPENCV}/{name}" for name in ("baboon.jpg", "chicky_512.png")), height=IMAGE_SIZE + 8
    )(share_directory)


TUNED: dict[str, Callable[[Path], Images]] = {
    "nature": _make_wallpaper_loader("Path", "EveningGlow", "FallenLeaf", "OneStandsOut"),
    "buildings": _make_file_loader(
        *(f"{_OPENCV}/{name}.jpg" for name in ("building", "leuvenA")),
        *(f"palapeli/collection/{name}*.jpg" for name in ("castle", "cincinnati")),
        height=450,
    ),
    "text": draw_text,
    "charts": draw_charts,
    "line_art": draw_line_art,
    "soft_scans": draw_soft_scans,
    "dense_shapes": draw_dense_shapes,
    "dark": _make_wallpaper_loader("DarkestHour", "MilkyWay", "ColdRipple", "Kite"),
}
HELD_OUT: dict[str, Callable[[Path], Images]] = {
    "faces": load_faces,
    "scans": draw_scans,
    "screens": draw_screens,
    "close_ups": _make_file_loader(
        *(f"backgrounds/mate/nature/{n}.jpg" for n in ("Garden", "LadyBird", "Aqua", "RainDrops"))
    ),
}
"""Not used when the defaults were chosen."""
