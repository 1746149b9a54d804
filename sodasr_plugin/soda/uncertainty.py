"""The stochastic teacher and its confidence: Eq. 5-7."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_SOFTMAXES = (torch.softmax, Tensor.softmax, nn.functional.softmax)
_SIGMOIDS = (torch.sigmoid, Tensor.sigmoid)
_EXTRA_SAMPLE_COUNT = 2**17


class GumbelNoise(TorchFunctionMode):
    """Eq. 5. While active, every softmax, even inside fused attention, is softmax((logits + g) / tau).

    A sigmoid gate is a softmax over (logit, 0), so it gets the difference of two Gumbel draws.
    """

    def __init__(self, tau: float) -> None:
        super().__init__()
        self.tau = tau
        self.perturbation_count = 0
        self._samples: dict[torch.dtype, Tensor] = {}

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is nn.functional.scaled_dot_product_attention:
            return self._perturb_attention(*args, **(kwargs or {}))
        if func is nn.functional.multi_head_attention_forward:  # Its softmax is internal, but it accepts a mask.
            return self._perturb_multi_head_attention(func, *args, **(kwargs or {}))
        if args and (func in _SOFTMAXES or func in _SIGMOIDS):
            logits = args[0]
            noise = (
                self._sample_gumbel(logits)
                if func in _SOFTMAXES
                else self._sample_gumbel(logits) - self._sample_gumbel(logits)
            )
            args = ((logits + noise).div_(self.tau), *args[1:])
            self.perturbation_count += 1
        return func(*args, **(kwargs or {}))

    def _perturb_attention(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Express the noise as fused attention's additive mask, and the temperature as its scale."""
        provided = dict(zip(("attn_mask", "dropout_p", "is_causal"), args, strict=False)) | kwargs
        noise = self._build_noise_mask(
            query.new_empty(*query.shape[:-1], key.shape[-2]), provided.pop("attn_mask", None)
        )
        scale = (provided.pop("scale", None) or query.shape[-1] ** -0.5) / self.tau
        return nn.functional.scaled_dot_product_attention(query, key, value, noise, scale=scale, **provided)

    def _perturb_multi_head_attention(
        self, func: Callable, query: Tensor, key: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        value, width, heads, weight, bias, *rest = args
        logits = query.new_empty(heads * (query.shape[1] if query.ndim == 3 else 1), len(query), len(key))
        kwargs["attn_mask"] = self._build_noise_mask(logits, kwargs.get("attn_mask"), keeps=False)
        weight, bias, kwargs["q_proj_weight"] = (
            None if x is None else torch.cat([x[:width] / self.tau, x[width:]])
            for x in (weight, bias, kwargs.get("q_proj_weight"))
        )
        return func(query, key, value, width, heads, weight, bias, *rest, **kwargs)

    def _build_noise_mask(self, logits: Tensor, mask: Tensor | None, keeps: bool = True) -> Tensor:
        """Return (noise + `mask`) / tau. A boolean mask keeps the positions that equal `keeps`."""
        self.perturbation_count += 1
        noise = self._sample_gumbel(logits)
        if mask is not None:
            noise = noise.masked_fill(mask != keeps, -torch.inf) if mask.dtype == torch.bool else noise + mask
        return noise / self.tau

    def _sample_gumbel(self, like: Tensor) -> Tensor:
        """Return a random slice of a pool of samples. New samples for every layer would cost more than the network."""
        size, sample_pool = like.numel(), self._samples.get(like.dtype)
        if sample_pool is None or len(sample_pool) < size + _EXTRA_SAMPLE_COUNT:
            uniform = torch.rand(size + _EXTRA_SAMPLE_COUNT, device=like.device).clamp_(min=1e-10)
            sample_pool = self._samples[like.dtype] = uniform.log_().neg_().log_().neg_().to(like.dtype)
        start = int(torch.randint(len(sample_pool) - size, ()))
        return sample_pool[start : start + size].view(like.shape)


def compute_mean_and_variance(samples: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. 6: the mean and the biased variance over dimension 0."""
    mean = samples.mean(0)
    return mean, (samples - mean).square_().mean(0)


def compute_confidence(variance: Tensor, alpha: float, beta: float) -> Tensor:
    """Eq. 7: beta - sigmoid(variance / alpha)."""
    return beta - torch.sigmoid(variance / alpha)
