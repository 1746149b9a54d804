"""Measure the estimator's calibration, and the false-positive rate at each no-harm probability threshold.

    python benchmarks/calibration.py [--images ROOT] [--directories N] [--held-out]

It applies random degradations to the harm benchmark's images. They share no code with the estimator's training.
"""

import argparse
import random
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from image_sets import HELD_OUT, TUNED
from simulation import DegradationPipeline

from sodasr_plugin.degradation import estimation
from sodasr_plugin.degradation.estimator_arch import DegradationType, compute_response_error
from sodasr_plugin.degradation.model import Degradation
from sodasr_plugin.media.image import to_tensor


def simulate_image_set(
    hr_images: list[np.ndarray], rng: random.Random
) -> tuple[DegradationType, Degradation, torch.Tensor]:
    """Return a random degradation's type and frequency response, and its LQ patches."""
    kind = rng.choice(
        [DegradationType.BICUBIC, DegradationType.BICUBIC, DegradationType.BLURRED, DegradationType.SHARPENED]
    )
    blur, disc = rng.uniform(0.3, 1) * (kind == DegradationType.BLURRED), rng.random() < 0.3
    amount, radius = rng.uniform(0.4, 1.6) * (kind == DegradationType.SHARPENED), rng.uniform(0.8, 1.8)
    noise, quality = rng.choice([0, 0, 2, 5, 10]), rng.choice([0, 0, 0, 70, 90])
    crops = []
    for index, hr in enumerate(hr_images):
        pipeline = DegradationPipeline(hr, 4, index)
        if blur:
            pipeline = (
                pipeline.apply_uniform_kernel(lambda y, x: np.hypot(y, x) < 2 * blur)
                if disc
                else pipeline.apply_blur(blur)
            )
        pipeline = pipeline.downsample_image().add_noise(noise).apply_unsharp_mask(amount, radius)
        lq = to_tensor((pipeline.compress_jpeg(quality) if quality else pipeline).to_uint8())
        crops += [lq[:, y : y + 64, x : x + 64] for y in (0, 16, 32) for x in (0, 16, 32)]
    degradation = Degradation.create_gaussian(blur, kernel_shape=0.75 * disc, sharpen=amount, sharpen_radius=radius)
    return kind, degradation, torch.stack(crops)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=Path, default=Path("/"), help="where Debian's packages are unpacked")
    parser.add_argument("--directories", type=int, default=40, help="for each subject")
    parser.add_argument("--held-out", action="store_true", help="the subjects that no constant was fitted on")
    args = parser.parse_args(argv)
    rng, kinds, probabilities, errors = random.Random(0), [], [], []
    for images in (HELD_OUT if args.held_out else TUNED).values():
        hr_images = [np.asarray(image, np.float32) / 255 for image in images(args.images / "usr/share")]
        for _ in range(args.directories):
            kind, degradation, crops = simulate_image_set(hr_images, rng)
            found = {each.type: each for each in estimation.estimate_degradation(crops)}
            kinds.append(kind)
            probabilities.append([found[each].probability for each in DegradationType])
            if kind != DegradationType.BICUBIC:
                errors.append((float(compute_response_error(found[kind].degradation, degradation)), found[kind].error))
    gt, probability = torch.tensor(kinds), torch.tensor(probabilities)
    sure, likeliest = probability.max(1)
    print("| Probability of the top hypothesis | Sets | Mean probability | Accuracy |\n|---|--:|--:|--:|")
    for low, high in ((0, 0.65), (0.65, 0.9), (0.9, 1)):
        among = (sure > low) & (sure <= high)
        right = (likeliest == gt)[among].float().mean()
        print(f"| {low} to {high} | {among.sum()} | {sure[among].mean():.2f} | {right:.2f} |")
    print("\n| Threshold | Bicubic sets adapted to | Other sets detected |\n|---|--:|--:|")
    for minimum in (0.5, 0.65, 0.8, 0.9):
        moved, plain = (sure >= minimum) & (likeliest != DegradationType.BICUBIC), gt == DegradationType.BICUBIC
        rightly = (moved & (likeliest == gt))[~plain].float().mean()
        print(f"| {minimum} | {moved[plain].float().mean():.1%} | {rightly:.1%} |")
    factors = torch.linspace(0.5, 2, 16)
    losses = torch.stack(
        [torch.nn.functional.cross_entropy(probability.clamp(min=1e-9).log() / t, gt) for t in factors]
    )
    print(f"\nThe temperature would best be multiplied by {factors[losses.argmin()]:.1f}.")
    actual, expected = map(fmean, zip(*errors, strict=True))
    print(f"The response's mean error is {actual:.3f}, and {expected:.3f} was expected.")


if __name__ == "__main__":
    main()
