"""Train the degradation estimator on random degradations. docs/method.md has the commands for the shipped one."""

import argparse
import random
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

import torch
from estimator_images import load_training_images
from random_degradations import SCALE, apply_realistic_degradation, sample_degradation
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional as F

from sodasr_plugin.degradation.estimator_arch import (
    PATCH_SIZE,
    SET_SIZE,
    DegradationEstimator,
    DegradationType,
    EstimatorOutput,
    compute_response_error,
    decode_parameters,
)
from sodasr_plugin.degradation.model import Degradation, DegradationParameters
from sodasr_plugin.image_ops import crop_border
from sodasr_plugin.training.soap import SOAP

MARGIN = 4
INITIAL_EXAMPLE_COUNT = 400
HR_PATCH_SIZE = SCALE * (PATCH_SIZE + 2 * MARGIN)
CONTENT_WEIGHTS = {
    "photographs": 9,
    "leaves": 3,
    "buildings": 3,
    "page": 4,
    "clip_art": 1.5,
    "screen": 1.5,
    "chart": 2,
    "line_art": 1,
}


class Example(NamedTuple):
    patches: Tensor
    type: DegradationType
    degradation: Degradation


def crop_detailed_patch(hr: Tensor) -> Tensor:
    """The more detailed of two random patches, as the estimator prefers those too."""
    positions = (
        [random.randint(0, size - HR_PATCH_SIZE) for size in hr.shape[-2:]] for _ in range(random.choice([1, 2, 2]))
    )
    patches = (hr[:, top : top + HR_PATCH_SIZE, left : left + HR_PATCH_SIZE] for top, left in positions)
    return max(patches, key=lambda patch: float(patch[:, ::4].diff().square().mean()))


def sample_example(library: dict[str, list[Tensor]], is_jpeg: bool) -> Example:
    """Patches from one camera. Most sets have one content type, and some only one image."""
    names = random.choices(list(CONTENT_WEIGHTS), list(CONTENT_WEIGHTS.values()), k=random.choice([1, 1, 2, 6]))
    contents = [random.choice(library[random.choice(names)]) for _ in range(random.choice([1, 3, 8, 16, 16]))]
    hr_images = torch.stack([crop_detailed_patch(random.choice(contents)) for _ in range(SET_SIZE)]).clamp(0, 1)
    hr_images = hr_images.rot90(random.randrange(4), (2, 3))
    if random.random() < 0.65:
        hr_images = hr_images ** torch.randn(SET_SIZE, 1, 1, 1).mul(0.3).exp()
        hr_images = hr_images * torch.empty(SET_SIZE, 1, 1, 1).uniform_(0.4, 1.2) * random.choice([1, 1, 1, 1, 0.35])
    kind, degradation = sample_degradation(is_jpeg)
    return Example(
        crop_border(apply_realistic_degradation(hr_images.clamp(0, 1), kind, degradation), MARGIN).contiguous(),
        kind,
        degradation,
    )


def compute_losses(estimate: EstimatorOutput, examples: list[Example]) -> dict[str, Tensor]:
    """Many parameter sets give the same response, so the response is the main loss; the parameters only break ties."""
    kinds = torch.tensor([example.type for example in examples])
    rows = torch.arange(len(kinds))
    guess = decode_parameters(estimate.settings[rows, kinds, None, None], kinds[:, None, None])
    gt = DegradationParameters(
        *(
            torch.tensor([getattr(e.degradation, field.name) for e in examples]).view(-1, 1, 1)
            for field in fields(DegradationParameters)
        )
    )
    response, log_error = compute_response_error(guess, gt), estimate.log_error[rows, kinds]
    levels = torch.tensor([0.15, 0.7])
    settings = F.l1_loss(guess.sharpen, gt.sharpen) + F.l1_loss(guess.smoothing, gt.smoothing) / 3
    # The shape of a wide blur shows only where the response is faint, which deconvolution amplifies.
    shape = (guess.kernel_shape - gt.kernel_shape).square() * (gt.blur_xx + gt.blur_yy).clamp(max=1)
    return {
        "response": 1.5 * response.mean(),
        "kind": 0.15 * F.cross_entropy(estimate.logits, kinds),
        "noise": 0.12
        * F.l1_loss((guess.compute_noise_std(levels) + 1 / 255).log(), (gt.compute_noise_std(levels) + 1 / 255).log()),
        "settings": 0.02 * (settings + 6 * shape.mean()),
        "error": 0.01
        * ((response.detach() + 0.003) / log_error.exp() + log_error).mean(),  # The Laplace negative log-likelihood.
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, default=Path("/"), help="where Debian's packages are unpacked")
    parser.add_argument("--steps", type=int, default=20000)
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--out", required=True, help="the package loads assets/{degradation,jpeg}_estimator_*")
    parser.add_argument("--jpeg", action="store_true", help="train on JPEGs only, with their quality as an input")
    parser.add_argument("--start", help="weights to go on from; layers that they lack start afresh")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)
    library = load_training_images(args.images, HR_PATCH_SIZE, 400, args.seed)
    print({name: len(hr_images) for name, hr_images in library.items()}, flush=True)
    net = DegradationEstimator(args.jpeg).to(memory_format=torch.channels_last)
    if net.compression:
        torch.nn.init.zeros_(net.compression.weight)
    if args.start:
        net.load_state_dict(load_file(args.start), strict=False)
    optimizer = SOAP(net.parameters(), args.lr, (0.95, 0.99), eps=1e-8, weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / 100, 1, 1.5 * (1 - n / args.steps)))
    recent: list[Example] = []
    running: dict[str, float] = {}
    for step in range(1, args.steps + 1):
        recent = [
            *recent[-3000:],
            *(sample_example(library, args.jpeg) for _ in range(4 if recent else INITIAL_EXAMPLE_COUNT)),
        ]
        examples = random.sample(recent, 8)
        qualities = torch.tensor([example.degradation.min_jpeg_quality for example in examples])
        terms = compute_losses(net(torch.stack([example.patches for example in examples]), qualities), examples)
        optimizer.zero_grad()
        torch.stack(list(terms.values())).sum().backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1)
        optimizer.step()
        schedule.step()
        running = {name: running.get(name, 0) + term.item() / 500 for name, term in terms.items()}
        if step % 500 == 0 or step == args.steps:
            print(f"step {step}:", *(f"{name} {value:.4f}" for name, value in running.items()), flush=True)
            running = {}
            save_file({name: value.half().contiguous() for name, value in net.state_dict().items()}, args.out)


if __name__ == "__main__":
    main()
