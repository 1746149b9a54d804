"""Train the starter RCAN for bicubic x4, as public checkpoints are: `python scripts/train_starter.py`."""

import argparse
import random
from pathlib import Path

import torch
from basicsr.archs.rcan_arch import RCAN
from natural_images import generate_drawings, load_training_photos
from torch import Tensor

from sodasr_plugin.dihedral import apply_transform
from sodasr_plugin.image_ops import crop_border, downsample_bicubic, quantize_to_8bit

SCALE, PATCH, MARGIN, BATCH = 4, 24, 2, 8
HR_PATCH_SIZE = SCALE * (PATCH + 2 * MARGIN)


def sample_patch(images: list[Tensor]) -> Tensor:
    """A patch with a random view and tint, since most of the photographs are gray."""
    image = random.choice(images)
    top, left = (random.randint(0, size - HR_PATCH_SIZE) for size in image.shape[-2:])
    patch = apply_transform(image[:, top : top + HR_PATCH_SIZE, left : left + HR_PATCH_SIZE], random.randrange(8))
    return patch[torch.randperm(3)] ** torch.randn(3, 1, 1).mul(0.3).exp()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10000)
    parser.add_argument("--out", default=Path(__file__).parents[1] / "examples/starter_rcan_x4.pth")
    args = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    kinds = (generate_drawings(400, 224, seed=1), load_training_photos())
    network = RCAN(3, 3, num_feat=32, num_group=2, num_block=3, squeeze_factor=8, upscale=SCALE)
    network.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(network.parameters(), betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.5e-3, args.steps, pct_start=0.03, cycle_momentum=False)
    for step in range(1, args.steps + 1):
        hr_images = torch.stack([sample_patch(random.choice(kinds)) for _ in range(BATCH)])
        with torch.autocast("cpu"):
            output = network(
                crop_border(quantize_to_8bit(downsample_bicubic(hr_images, SCALE)), MARGIN).contiguous(
                    memory_format=torch.channels_last
                )
            )
        loss = (output - crop_border(hr_images, SCALE * MARGIN)).abs().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 1000 == 0:
            print(f"step {step}: L1 {loss:.4f}", flush=True)
    torch.save({"params": {name: value.contiguous() for name, value in network.state_dict().items()}}, args.out)


if __name__ == "__main__":
    main()
