"""Synthetic pages, screens, charts, buildings and line art: the content least like natural images.

Each function draws one gray image, `IMAGE_SIZE` pixels wide, at four times the LQ size.
"""

import random
import string
from collections.abc import Callable
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

IMAGE_SIZE = 448
FONT_DIRECTORIES = ("dejavu", "liberation2", "ebgaramond", "comic-neue", "ipafont-gothic", "noto")
_LETTERS = "eeeeetttaaaooiinnsshhrrddllcumwfgypbvk"


@cache
def _list_fonts() -> list[list[Path]]:
    directories = [list(Path("/usr/share/fonts").glob(f"*/{name}/*.[ot]tf")) for name in FONT_DIRECTORIES]
    return [sorted(path for path in directory if "Initials" not in path.name) for directory in directories if directory]


def _sample_log_uniform(low: float, high: float) -> float:
    return low * (high / low) ** random.random()


def _sample_font(low: float, high: float) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(random.choice(random.choice(_list_fonts())), round(_sample_log_uniform(low, high)))


def _sample_words(font: ImageFont.FreeTypeFont, count: int) -> str:
    if "ipa" in str(font.path) and random.random() < 0.7:
        return "".join(chr(random.randint(0x4E00, 0x6FFF)) for _ in range(3 * count))
    letters = random.choice([_LETTERS] * 5 + [_LETTERS.upper(), string.digits + ".,", string.printable[:94]])
    return " ".join("".join(random.choices(letters, k=random.randint(1, 9))) for _ in range(count))


def _sample_colors() -> tuple[int, int]:
    paper, ink = random.choice([255, 255, random.randint(170, 255)]), random.choice([0, random.randint(0, 110)])
    return (paper, ink) if random.random() < 0.75 else (ink, paper)


def _sample_position() -> tuple[int, int]:
    return random.randint(-20, IMAGE_SIZE), random.randint(-20, IMAGE_SIZE)


def draw_page() -> Image.Image:
    paper, ink = _sample_colors()
    draw = ImageDraw.Draw(image := Image.new("L", (IMAGE_SIZE, IMAGE_SIZE), paper))
    font = _sample_font(10, 90)
    for top in range(-5, IMAGE_SIZE, round(font.size * random.uniform(1.05, 1.9))):
        words = 2 + IMAGE_SIZE // 2 // int(font.size) if random.random() < 0.8 else 2
        draw.text((random.randint(-9, 9), top), _sample_words(font, words), ink, font)
    return image


def draw_screen() -> Image.Image:
    draw = ImageDraw.Draw(image := Image.new("L", (IMAGE_SIZE, IMAGE_SIZE), _sample_colors()[0]))
    font, grid = _sample_font(11, 56), random.choice([1, 2, 4])
    for _ in range(random.randint(6, 40)):
        (paper, ink), (x, y) = _sample_colors(), (value // grid * grid for value in _sample_position())
        box = (x, y, x + round(_sample_log_uniform(16, 400)), y + round(_sample_log_uniform(16, 200)))
        draw.rounded_rectangle(box, random.choice([0, 6]), paper, random.choice([None, 128, ink]), grid)
        draw.text((x + 6, y + 3), _sample_words(font, random.randint(0, 3)), ink, font)
    return image


def draw_chart() -> Image.Image:
    paper, ink = _sample_colors()
    draw = ImageDraw.Draw(image := Image.new("L", (IMAGE_SIZE, IMAGE_SIZE), paper))
    font, gap, width = _sample_font(11, 40), random.randint(14, 150), round(_sample_log_uniform(1, 8))
    rule, bars = random.randint(*sorted((paper, ink))), random.random() < 0.35
    for at in range(random.randrange(gap), IMAGE_SIZE, gap):
        draw.line([(0, at), (IMAGE_SIZE, at)], rule, max(1, width // 2))
        draw.line([(at, 0), (at, IMAGE_SIZE)], rule, max(1, width // 2))
        draw.text(_sample_position(), f"{random.uniform(0, 99):.1f}", ink, font)
        if bars:
            draw.rectangle((at, random.randrange(IMAGE_SIZE), at + 0.7 * gap, IMAGE_SIZE), random.randrange(255))
    for _ in range(random.randint(1, 7)):
        xs = np.linspace(0, IMAGE_SIZE, round(_sample_log_uniform(6, 200)))
        ys = random.randrange(IMAGE_SIZE) + np.cumsum([random.gauss(0, 150 / len(xs) ** 0.5) for _ in xs])
        points, shade = list(zip(xs.tolist(), ys.tolist(), strict=True)), random.randrange(200)
        if random.random() < 0.7:
            draw.line(points, shade, width, "curve")
        else:
            for point in points:
                draw.circle(point, 2 * width, shade)
    return image


def draw_line_art() -> Image.Image:
    paper, ink = _sample_colors()
    draw = ImageDraw.Draw(image := Image.new("L", (IMAGE_SIZE, IMAGE_SIZE), paper))
    width = _sample_log_uniform(1, 9)
    for _ in range(round(_sample_log_uniform(6, 80))):
        corners, t = np.array([_sample_position() for _ in range(3)]), np.linspace(0, 1, 24)[:, None]
        curve = (1 - t) ** 2 * corners[0] + 2 * t * (1 - t) * corners[1] + t**2 * corners[2]
        shift = np.array([random.gauss(0, 7), random.gauss(0, 7)])
        for stroke in range(random.choice([1, 1, 1, 8])):  # Hatching.
            draw.line((curve + stroke * shift).flatten().tolist(), ink, round(width * random.uniform(0.7, 1.5)))
    return image


def _draw_wall() -> np.ndarray:
    """Rows of windows, bricks, slats or tiles, at twice the size."""
    width, height = (round(_sample_log_uniform(14, 260)) for _ in range(2))
    cell = np.full((height, width), random.random(), np.float32)
    for _ in range(random.randint(1, 5)):
        (top, bottom), (left, right) = (
            sorted(random.sample(range(size), 2)) if random.random() < 0.75 else (0, size) for size in cell.shape
        )
        cell[top:bottom, left:right] = random.random()
    rows, columns = 2 * IMAGE_SIZE // height + 1, 2 * IMAGE_SIZE // width + 1
    variety = np.random.default_rng(random.getrandbits(32)).normal(1, random.uniform(0, 0.25), (rows, columns))
    return np.kron(variety.astype(np.float32), cell)


def draw_buildings() -> Image.Image:
    size = 2 * IMAGE_SIZE
    canvas = np.full((size, size), random.random(), np.float32)
    square = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.float32) * size
    for index in range(random.randint(1, 4)):
        skew = random.choice([0.01, 0.1, 0.2]) * size
        corners = square + np.array([[random.gauss(0, skew), random.gauss(0, skew)] for _ in square], np.float32)
        transform = cv2.getPerspectiveTransform(square, corners)
        wall = cv2.warpPerspective(_draw_wall(), transform, (size, size), borderMode=cv2.BORDER_WRAP)
        outline = cv2.convexHull(2 * np.array([_sample_position() for _ in range(6)], np.int32))
        mask = cv2.fillPoly(np.full((size, size), index == 0, np.uint8), [outline], (1,))
        canvas = np.where(mask, wall, canvas)
    return Image.fromarray((255 * canvas.clip(0, 1)).astype(np.uint8)).reduce(2)


GENERATORS: dict[str, Callable[[], Image.Image]] = {
    "page": draw_page,
    "screen": draw_screen,
    "chart": draw_chart,
    "line_art": draw_line_art,
    "buildings": draw_buildings,
}
