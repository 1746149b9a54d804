"""The report's plots, as SVG."""

import io

import torch
from matplotlib.figure import Figure

from sodasr_plugin.analysis.policy import AdaptationPlan
from sodasr_plugin.analysis.response import BANDS, Gains

_TITLES = {
    "confidence": "Confidence, mean",
    "confidence_min": "Confidence, lowest",
    "l_rec": "Rectified L1 loss",
    "l_percep": "Perceptual loss",
    "l_low": "Low-frequency loss",
    "l_high_g": "Adversarial loss",
    "l_high_d": "Discriminator's loss",
    "l_pair": "Pair loss",
    "l_pair_percep": "Perceptual pair loss",
    "l_texture": "Texture loss",
    "l_gan_g": "Adversarial loss",
    "l_gan_d": "Discriminator's loss",
}


def plot_losses(history: list[dict[str, float]]) -> bytes:
    """Plot each loss, and the confidence if it varies."""
    names = [name for name in history[-1] if name != "step" and any(row.get(name) != 1 for row in history)]
    rows = -(-len(names) // 4)
    figure = Figure(figsize=(11, 2.3 * rows), layout="constrained")
    for index, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, min(len(names), 4), index, title=_TITLES.get(name, name), xlabel="step")
        axes.plot(*zip(*((row["step"], row[name]) for row in history if name in row), strict=True), linewidth=1)
    return _render_svg(figure)


def plot_degradation(plan: AdaptationPlan, result: Gains | None) -> bytes:
    """Plot the frequency response, the required gain beside the source's and the result's, and the noise."""
    figure = Figure(figsize=(11, 3), layout="constrained")
    response, gain, noise = figure.subplots(1, 3, width_ratios=(1, 1.3, 1.3))
    axis = torch.linspace(-0.5, 0.5, 65)
    image = response.imshow(
        plan.degradation.compute_frequency_response(axis[:, None], axis).numpy(),
        "RdBu_r",
        vmin=0,
        vmax=2,
        extent=(-0.5, 0.5, 0.5, -0.5),
    )
    figure.colorbar(image, label="gain (1 = bicubic)")
    response.set(title="Frequency response of the degradation", xlabel="cycles per pixel")
    gain.plot(BANDS, plan.required_gain, "o-", label="required")
    gain.plot(BANDS, plan.source_gain, "s--", label="source")
    if result:
        gain.plot(BANDS, result, "^-", label="adapted")
    gain.set(title="Gain on detail", xlabel="cycles per pixel")
    gain.set_ylim(0, 1.15 * max(*plan.required_gain, *plan.source_gain, *(result or ()), 1))
    gain.legend(frameon=False)
    brightness = torch.linspace(0, 1, 33)
    levels = 255 * plan.degradation.compute_noise_std(brightness)
    noise.plot(255 * brightness.numpy(), levels.numpy())
    noise.set(title="Noise", xlabel="brightness", ylabel="8-bit units", ylim=(0, max(3, 1.2 * float(levels.max()))))
    return _render_svg(figure)


def _render_svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()
