"""`optimize_parameters`, against the method written out plainly."""

import copy
from types import SimpleNamespace

import pytest
import torch
from support import DEFAULT_PRESET, PAPER_PARTS, ROOT, assert_same, build_soda_model, get_batch, make_options, run_steps
from torch.nn import functional as F

from sodasr_plugin.degradation.back_projection import apply_wiener_filter, back_project_pseudo_labels
from sodasr_plugin.degradation.model import Degradation
from sodasr_plugin.degradation.synthesis import synthesize_lq
from sodasr_plugin.dihedral import ALL_TRANSFORMS, apply_transform, invert_transform
from sodasr_plugin.errors import SodaError
from sodasr_plugin.files import ASSETS
from sodasr_plugin.image_ops import apply_frequency_filter, downsample_bicubic
from sodasr_plugin.losses.texture import TextureLoss
from sodasr_plugin.networks.properties import detect_network_properties
from sodasr_plugin.options_file import read_options
from sodasr_plugin.training.loss_config import resolve_auto_weights
from sodasr_plugin.training.optimizers import estimate_learning_rate, restore_optimizer, serialize_optimizer
from sodasr_plugin.training.soap import SOAP

SELF_TRAINING = {"train.cross_scale_opt": None, "train.teacher": {"views": 8}, "train.low_freq_opt.loss_weight": 0.1}


def test_self_training_matches_reference_implementation(tmp_path):
    changes = {"train.optim_g": {"lr": 1e-3, "eps": 1e-3}, "train.ema_decay": 0.9, "train.ema_start": 1}
    changes["train.scheduler"] = {"type": "MultiStepLR", "milestones": []}
    model = build_soda_model(make_options(tmp_path, **SELF_TRAINING, **changes))
    student, teacher = copy.deepcopy(model.net_g), copy.deepcopy(model.net_g)
    optimizer = torch.optim.Adam(student.parameters(), 1e-3, (0.9, 0.99), eps=1e-3)
    for step in (1, 2, 3):
        lq = get_batch(model, step)["lq"]
        with torch.no_grad():
            transforms = torch.stack(
                [invert_transform(teacher(apply_transform(lq, transform)), transform) for transform in ALL_TRANSFORMS]
            )
        confidence = 1.5 - torch.sigmoid(transforms.var(0, correction=0) / 4e-4)
        output = student(lq)
        rectified = (confidence * (output - transforms.mean(0))).abs().mean()
        low = 0.1 * F.l1_loss(F.avg_pool2d(output, 8), F.avg_pool2d(lq, 2))
        optimizer.zero_grad()
        (rectified + low).backward()
        optimizer.step()
        if step > 1:
            teacher.load_state_dict(
                {k: 0.9 * v + 0.1 * student.state_dict()[k] for k, v in teacher.state_dict().items()}
            )
        run_steps(model, [step])
        expected = {
            "l_rec": rectified,
            "l_low": low,
            "confidence": confidence.mean(),
            "confidence_min": confidence.min(),
        }
        assert model.get_current_log() == pytest.approx({k: v.item() for k, v in expected.items()}, rel=1e-3)
    torch.testing.assert_close(model.net_g.state_dict(), student.state_dict(), atol=2e-5, rtol=0)
    torch.testing.assert_close(model.net_g_ema.state_dict(), teacher.state_dict(), atol=2e-5, rtol=0)


def test_gumbel_teacher_makes_forty_passes(tmp_path):
    model = build_soda_model(
        make_options(tmp_path, **{"train.teacher": {"views": 8, "uncertainty": "gumbel", "passes": 5}})
    )
    seen = []
    model.net_g_ema.conv_first.register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    _, confidence = model.teacher.predict_with_confidence(torch.rand(3, 3, 12, 20))
    assert sum(seen) == 3 * 40
    assert 0.5 <= confidence.min() < confidence.max() <= 1


@pytest.mark.parametrize(
    ("block", "key"),
    [
        ("pixel_opt", "l_rec"),
        ("texture_opt", "l_texture"),
        ("low_freq_opt", "l_low"),
        ("high_freq_opt", "l_high_g"),
        ("gan_opt", "l_gan_g"),
        ("cross_scale_opt", "l_pair"),
        ("grid_opt", "l_grid"),
    ],
)
def test_each_loss_trains_alone_with_ema_disabled(tmp_path, block, key):
    off = {f"train.{name}_opt": {"loss_weight": 0} for name in ("pixel", "low_freq", "cross_scale")}
    model = build_soda_model(make_options(tmp_path, **off | {f"train.{block}": {}, "train.ema_decay": 0}))
    run_steps(model, [1, 2])
    assert {name for name in model.get_current_log() if name.startswith("l_")} - {"l_high_d", "l_gan_d"} == {key}
    assert_same(model.net_g_ema.state_dict(), torch.load("source.pth")["params"])
    assert_same(model.build_adapted_model().network.state_dict(), model.net_g.state_dict())
    assert not torch.equal(model.net_g.conv_last.weight, model.net_g_ema.conv_last.weight)


def test_gt_in_batch_is_ignored(tmp_path):
    results = []
    for extra in ({}, {"gt": torch.rand(4, 3, 64, 64)}):
        model = build_soda_model(make_options(tmp_path, **PAPER_PARTS))
        model.feed_data(get_batch(model, 1) | extra)
        model.optimize_parameters(1)
        results.append(model.net_g.state_dict())
    assert_same(*results)


def test_auto_lr_decreases_with_output_sensitivity():
    def build_chain(gain):
        torch.manual_seed(0)
        layers = [torch.nn.Conv2d(3, 12, 3, padding=1), torch.nn.PixelShuffle(2), torch.nn.Conv2d(3, 3, 3, padding=1)]
        layers[0].weight.data /= gain
        layers[2].weight.data *= gain
        return torch.nn.Sequential(*layers)

    calm, touchy = (
        estimate_learning_rate(network, detect_network_properties(network))
        for network in (build_chain(30), build_chain(300))
    )
    assert touchy == pytest.approx(calm / 10, rel=0.2)


def test_default_preset_matches_reference_implementation(tmp_path):
    changes = {"train.optim_g": {"type": "SOAP", "lr": 1e-3, "eps": 10}, "train.camera.strength": 0.8}
    changes["train.scheduler"] = {"type": "MultiStepLR", "milestones": []}
    model = build_soda_model(make_options(tmp_path, **DEFAULT_PRESET | changes))
    degradation, source = Degradation.create_gaussian(blur=0.6, noise=2 / 255), copy.deepcopy(model.net_g)
    student, teacher, students = copy.deepcopy(source), copy.deepcopy(source), []
    optimizer = SOAP(student.parameters(), 1e-3, (0.9, 0.99), weight_decay=0, eps=1e-3)
    for step in (1, 2, 3):
        batch = get_batch(model, step)
        lq, hr_images = batch["lq"][:2], batch["hr_patch"][2:]
        model.begin_step(step)  # For its seed: the view, the cameras' turns and their noise are drawn in this order.
        transform = int(torch.randperm(8)[0])
        torch.randint(1, (4,))
        with torch.no_grad():
            pseudo_label = invert_transform(teacher(apply_transform(lq, transform)), transform)
            residual = apply_wiener_filter(lq, degradation, 0.5).clamp(0, 1) - F.interpolate(
                pseudo_label.clamp(0, 1), 16, mode="bicubic", antialias=True
            ).clamp(0, 1)
            pseudo_label = pseudo_label + F.interpolate(
                apply_frequency_filter(residual, Degradation.create_gaussian(blur=0.7).compute_frequency_response),
                64,
                mode="bicubic",
            )
        gt = torch.cat([hr_images, pseudo_label.clamp(0, 1)])
        loss = (student(synthesize_lq(gt, degradation, 4, 0.5)) - gt).abs().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        students.append(copy.deepcopy(student.state_dict()))
        teacher.load_state_dict({k: 0.95 * v + 0.05 * students[-1][k] for k, v in teacher.state_dict().items()})
        run_steps(model, [step])
        assert model.get_current_log()["l_pair"] == pytest.approx(loss.item(), rel=1e-3)
    average = {
        k: sum(s[k] * 0.95 ** (2 - n) for n, s in enumerate(students)) / (1 + 0.95 + 0.95**2) for k in students[0]
    }
    expected = {k: 0.2 * v + 0.8 * average[k] for k, v in source.state_dict().items()}
    assert (expected["conv_last.weight"] - source.conv_last.weight).abs().max() > 2e-4
    torch.testing.assert_close(model.net_g.state_dict(), student.state_dict(), atol=2e-5, rtol=0)
    torch.testing.assert_close(model.build_adapted_model().network.state_dict(), expected, atol=2e-5, rtol=0)


def test_adapted_model_is_continuous_at_ema_start(tmp_path):
    model = build_soda_model(
        make_options(tmp_path, **{"train.ema_decay": 0.999, "train.ema_start": 6, "train.total_iter": 50})
    )
    moved = []
    for step in range(1, 9):
        run_steps(model, [step])
        moved.append(
            (model.build_adapted_model().network.conv_last.weight - model.source.network.conv_last.weight).norm()
        )
    assert moved[7] > 0.9 * moved[5] > 0


def test_only_last_fraction_of_parameters_is_trained(tmp_path):
    model = build_soda_model(make_options(tmp_path, **{"train.learning_share": 0.5}))
    run_steps(model, [1])
    before = dict(model.source.network.named_parameters())
    moved = [not torch.equal(weight, before[name]) for name, weight in model.net_g.named_parameters()]
    assert moved == sorted(moved) and not moved[0]
    sizes = torch.tensor([weight.numel() for weight in model.net_g.parameters()])
    assert 0.5 <= sizes[moved].sum() / sizes.sum() < 0.7


@pytest.mark.parametrize("kind", ["L1Loss", "MSELoss", "CharbonnierLoss"])
def test_basicsr_pixel_losses_receive_confidence_as_weight(tmp_path, kind):
    model = build_soda_model(make_options(tmp_path, **SELF_TRAINING, **{"train.pixel_opt": {"type": kind}}))
    lq = get_batch(model, 1)["lq"]
    pseudo_label, confidence = model.teacher.predict_with_confidence(lq)
    error = (model.net_g(lq) - pseudo_label).abs() ** (2 if kind == "MSELoss" else 1)
    run_steps(model, [1])
    assert model.get_current_log()["l_rec"] == pytest.approx(
        ((confidence * error).sum() / confidence.sum()).item(), rel=0.01
    )


def test_basicsr_perceptual_loss_and_dists_train(tmp_path, vgg16, monkeypatch):
    monkeypatch.setattr(
        "torchvision.models.vgg.vgg16", lambda pretrained: SimpleNamespace(features=copy.deepcopy(vgg16))
    )
    stock_config = {"type": "PerceptualLoss", "vgg_type": "vgg16", "layer_weights": {"conv2_2": 1}}
    changes = {"train.perceptual_opt": stock_config, "train.pair_perceptual_opt": {}}
    model = build_soda_model(make_options(tmp_path, **changes))
    run_steps(model, [1])
    assert model.get_current_log()["l_percep"] > 0 and 0 < model.get_current_log()["l_pair_percep"] < 1


def test_incompatible_discriminator_is_rejected(tmp_path):
    changes = {"network_d": {"type": "UNetDiscriminatorSN", "num_in_ch": 3}, "train.high_freq_opt": {}}
    with pytest.raises(SodaError, match=r"network_d: UNetDiscriminatorSN cannot take.*gan_opt"):
        build_soda_model(make_options(tmp_path, **changes))


def test_shipped_options_run_every_part(tmp_path):
    shipped = read_options(ROOT / "options/soda_rcan.yml")
    changes = {"train": shipped["train"] | {"camera": {"known": {"blur": 0.6}}}, "network_wat": shipped["network_wat"]}
    model = build_soda_model(make_options(tmp_path, **changes, **{"train.wat_probability": 1}))
    wat, passes, confidences = copy.deepcopy(model.net_wat.state_dict()), [], set()
    model.net_g_ema.conv_first.register_forward_hook(lambda _, inputs, __: passes.append(len(inputs[0])))
    for step in range(1, 7):
        run_steps(model, [step])
        confidences.add(model.get_current_log()["confidence"])
    assert sum(passes) == 6 * 2 * 8 and len(confidences) == 6
    assert all(not torch.equal(value, wat[name]) for name, value in model.net_wat.state_dict().items())
    assert not torch.equal(model.net_g_ema.conv_last.weight, model.source.network.conv_last.weight)


CRISP = {f"train.{key}": value for key, value in read_options(ASSETS / "preset_crisp.yml")["train"].items()} | {
    "train.pixel_opt": None,
    "train.pair_perceptual_opt": None,
}


def test_degraded_images_train_on_back_projected_pseudo_labels(tmp_path):
    model = build_soda_model(make_options(tmp_path, **CRISP))
    lq, source = get_batch(model, 1)["lq"][:2], model.source.network
    with torch.no_grad():
        output = source(lq)
        pseudo_label = back_project_pseudo_labels(output, lq, Degradation.create_gaussian(blur=0.6, noise=2 / 255), 0.5)
    run_steps(model, [1])
    log = model.get_current_log()
    assert log["l_pair"] == pytest.approx(1.5 * F.l1_loss(output, pseudo_label).item(), rel=1e-3)
    assert log["l_reconciled"] == pytest.approx(
        10 * F.l1_loss(downsample_bicubic(output, 4), downsample_bicubic(pseudo_label, 4)).item(), rel=1e-3
    )
    assert log["l_texture"] == pytest.approx(TextureLoss(8)(output, pseudo_label).item(), rel=1e-3)


def test_distillation_limits_auto_interpolation_weight(tmp_path):
    auto, told = (
        build_soda_model(make_options(tmp_path, **CRISP, **{"train.camera.strength": s})) for s in ("auto", 1)
    )
    assert (
        auto.analysis.groups[0].plan.interpolation_weight > auto.interpolation_weight == 0.6
        and told.interpolation_weight == 1
    )


@pytest.mark.parametrize(
    ("degradation", "learns"), [({"blur": 0.6}, True), ({"sharpen": 0.6, "smoothing": 2.5}, False)]
)
def test_first_layers_train_only_on_degraded_images(tmp_path, monkeypatch, degradation, learns):
    monkeypatch.setattr("sodasr_plugin.training.strategies._TRAINABLE_PARAMETER_COUNT", 1000)
    model = build_soda_model(
        make_options(tmp_path, **CRISP, **{"train.learning_share": "auto", "train.camera.known": degradation})
    )
    assert model.net_g.conv_first.weight.requires_grad == learns and model.net_g.conv_last.weight.requires_grad


def test_optimizer_state_of_other_parameters_is_rejected(tmp_path):
    changes = {"train.optim_g": {"type": "SOAP"}}
    whole, part = (
        build_soda_model(make_options(tmp_path, **changes, **{"train.learning_share": fraction}))
        for fraction in (1, 0.5)
    )
    run_steps(whole, [1])
    with pytest.raises(SodaError, match="learning_share"):
        restore_optimizer(part.optimizers[0], serialize_optimizer(whole.optimizers[0]))


def test_clean_images_serve_as_pseudo_hr(tmp_path):
    model = build_soda_model(
        make_options(tmp_path, **CRISP, **{"train.camera.known": {"sharpen": 0.6, "smoothing": 2.5}})
    )
    run_steps(model, [1])
    assert (
        model.strategy.uses_hr_patches
        and not model.strategy.uses_pseudo_labels
        and "l_reconciled" not in model.get_current_log()
    )


def test_written_loss_weight_is_applied_and_logged(tmp_path):
    def get_low_frequency_loss(weight):
        model = build_soda_model(
            make_options(tmp_path, **DEFAULT_PRESET | {"train.low_freq_opt": {"loss_weight": weight}})
        )
        run_steps(model, [1])
        return model.get_current_log()["l_low"], model._describe_configuration()

    (unit_loss, _), (scaled_loss, description) = get_low_frequency_loss(1), get_low_frequency_loss(5)
    assert scaled_loss == pytest.approx(5 * unit_loss) and unit_loss > 0
    assert "low_freq_opt, WaveletLowLoss, weight 5" in description and "pixel_opt" not in description


@pytest.mark.parametrize(("pseudo_label_weight", "expected"), [(0, (0.05, 1)), (0.85, (0.85, 0.15)), (None, (1, 1))])
def test_auto_weights_follow_the_analysis(pseudo_label_weight, expected):
    configs = {key: {"loss_weight": "auto"} for key in ("pixel_opt", "cross_scale_opt")}
    resolved = resolve_auto_weights(configs | {"low_freq_opt": {"loss_weight": 2}}, pseudo_label_weight, 0.05)
    assert [config["loss_weight"] for config in resolved.values()] == pytest.approx([*expected, 2])


def test_discriminator_real_samples_are_image_patches_under_distillation(tmp_path):
    model = build_soda_model(make_options(tmp_path, **CRISP, **{"train.gan_opt": {}}))
    inputs = []
    model.net_d.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    run_steps(model, [1])
    assert model.strategy.back_projects_pseudo_labels
    assert_same(inputs[-1][:2], get_batch(model, 1)["hr_patch"][2:])


def test_pseudo_label_cache_with_ema_teacher_is_rejected(tmp_path):
    with pytest.raises(SodaError, match=r"train\.teacher\.bank cannot follow an EMA teacher"):
        build_soda_model(make_options(tmp_path, **{"train.teacher.bank": 8}))
