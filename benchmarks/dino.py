"""A distance that no preset trains on: `gain.py --metrics dino`. It needs `pip install transformers`."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F
from torchvision.transforms.functional import normalize

from sodasr_plugin.media.image import to_tensor


@cache
def _load_network() -> Any:
    from transformers import AutoModel

    return AutoModel.from_pretrained("facebook/dinov2-small").eval()


@torch.no_grad()
def calculate_dino(img: np.ndarray, img2: np.ndarray, **_: Any) -> float:
    """Return 1 - the mean cosine similarity of the two images' DINOv2 features (Oquab et al., 2023), patch by patch."""
    pair = torch.stack([to_tensor(np.atleast_3d(image)).flip(0).expand(3, -1, -1) for image in (img, img2)])
    features, gt = _load_network()(normalize(pair, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])).last_hidden_state[
        :, 1:
    ]
    return float(1 - F.cosine_similarity(features, gt, dim=1).mean())
