"""Options files as people type and save them."""

import codecs
import shutil
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    GT_DIRECTORY,
    LQ_DIRECTORY,
    ROOT,
    assert_same,
    make_options,
    run_command,
    run_training,
    write_options,
)

import sodasr_plugin
from sodasr_plugin.cli.main import main
from sodasr_plugin.errors import SodaError
from sodasr_plugin.files import ASSETS
from sodasr_plugin.launch import script
from sodasr_plugin.launch.prepare import validate_options
from sodasr_plugin.options_file import dump_options, parse_override, parse_yaml, read_options, set_option
from sodasr_plugin.training.state import read_state


def test_yaml_scalars_are_parsed_as_intended():
    text = "{lr: 1e-4, a: 1E3, b: 5.e-1, c: 0100, d: !!float 2e-4, e: None, name: 2024_01, dataroot_lq: 1e3, suffix: ~}"
    expected = {
        "lr": 1e-4,
        "a": 1000,
        "b": 0.5,
        "c": 100,
        "d": 2e-4,
        "e": None,
        "name": "2024_01",
        "dataroot_lq": "1e3",
    }
    assert parse_yaml(text, "file") == expected | {"suffix": None}


@given(st.text() | st.sampled_from(["1e3", "None", "no", "~", "a: b", "#x", "!!python/name:os.system", "0100"]))
def test_text_written_to_a_file_stays_text(text):
    assert parse_yaml(dump_options({"name": text, "other": text}), "file") == {"name": text, "other": text}


def test_overrides():
    assert parse_override("train:optim_g:lr=1e-4") == ("train.optim_g.lr", 1e-4)
    assert parse_override("datasets.train.dataroot_lq=a=b #[1]") == ("datasets.train.dataroot_lq", "a=b #[1]")
    assert parse_override("network_wat=~") == ("network_wat", None)


@pytest.mark.parametrize(("mark", "encoding"), [(codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le")])
def test_windows_encoded_file_with_home_path_trains(tmp_path, monkeypatch, mark, encoding):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copytree(LQ_DIRECTORY, tmp_path / "Fotos für 写真")
    changes = {"datasets.train.dataroot_lq": "~/Fotos für 写真", "path.pretrain_network_g": "~/source.pth"}
    changes |= {"train.total_iter": "ITER", "train.optim_g": {"lr": "RATE", "betas": [0, 0.99]}}
    changes |= {"network_g.num_feat": "8", "network_g.num_in_ch": "3", "train.cross_scale_opt.loss_weight": "1"}
    text = dump_options(make_options(tmp_path, **changes)).decode().replace("ITER", "1e1").replace("RATE", "1e-4")
    (tmp_path / "run.yml").write_bytes(mark + text.replace("\n", "\r\n").encode(encoding))
    script.run_script(["-opt", "run.yml"], is_train=True)
    assert read_state(tmp_path / "run/training_states/10.state")["iter"] == 10
    assert read_options(tmp_path / "run/run.yml") == read_options(tmp_path / "run.yml")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("train.teacher.veiws", 2, "train.teacher.veiws: unknown option; did you mean 'views'"),
        ("netwrk_wat", {}, "netwrk_wat: unknown option; did you mean 'network_wat'"),
        ("network_wat", {"type": "WATArch", "level": [1]}, "network_wat.level: unknown option; did you mean 'levels'"),
        ("network_wat", {"type": "WATArch", "dropout": 2}, "network_wat.dropout: input should be less than 1"),
        ("network_g.num_feats", 8, "network_g.num_feats: unknown option; did you mean 'num_feat'"),
        ("network_g.type", "RCNA", "network_g.type: unknown type 'RCNA'; did you mean 'RCAN'"),
        ("train.low_freq_opt.loss_wieght", 1, "train.low_freq_opt.loss_wieght: .*'loss_weight'"),
        (
            "train.cross_scale_opt.loss_weight",
            "much",
            "train.cross_scale_opt.loss_weight: input should be a valid number",
        ),
        ("train.perceptual_opt", {"type": "GANLoss"}, "train.perceptual_opt.type: .*use VGGPerceptualLoss"),
        ("train.high_freq_opt", {"type": "L1Loss"}, "train.high_freq_opt.type: .*use WaveletHighLoss"),
        ("train.total_iter", 1.5, "train.total_iter: input should be a valid integer"),
        ("train.optim_g.lr", "1,5e-4", "train.optim_g.lr: input should be a valid number"),
        ("train.teacher", 8, "train.teacher: expected a mapping"),
        ("train", {"total_iter": 1}, "no loss is enabled"),
        ("train.scheduler", {"type": "CosineAnnealingRestartLR", "periods": [2]}, "train.scheduler.periods"),
        ("path.photos", "here", "path.photos: unknown option"),
        ("path.pretrain_network_g", None, "path.pretrain_network_g: this option is required"),
        ("path.pretrain_network_g", "gone.pth", "path.pretrain_network_g: there is no file gone.pth"),
        ("path.resume_state", "gone.state", "gone.state"),
        ("datasets.train.dataroot_lq", "gone", "datasets.train.dataroot_lq: there is no directory gone"),
        ("datasets.train.gt_size", 96, "datasets.train.gt_size: unknown option; .*gt_size divided by the scale"),
        ("datasets.train", {"type": "PairedImageDataset", "dataroot_gt": str(GT_DIRECTORY)}, "never on ground truth"),
        ("val.metrics.psnr", {"type": "calculate_pnsr"}, "val.metrics.psnr.type: .*'calculate_psnr'"),
        ("model_type", "sodamodel", "model_type: .*did you mean 'SODAModel'"),
        ("name", "../elsewhere", "name: "),
    ],
)
def test_invalid_option_is_rejected_by_name(tmp_path, key, value, message):
    with pytest.raises(SodaError, match=message):
        run_training(make_options(tmp_path, **{key: value}), tmp_path)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"name: a\ntrain:\n\ttotal_iter: 3\n", "line 3"),
        (b"name: a\nname: b\n", "line 2: 'name' is given twice"),
        ("name: für\n".encode("cp1252"), "save it as UTF-8"),
        (b"", "not an options file"),
        (b"a: !!python/object/apply:os.getcwd []", "line 1"),
    ],
)
def test_invalid_yaml_is_rejected_with_cause(tmp_path, content, message):
    (tmp_path / "run.yml").write_bytes(content)
    with pytest.raises(SodaError, match=f"run.yml.*{message}"):
        read_options(tmp_path / "run.yml")


def test_invalid_file_keeps_earlier_run(tmp_path):
    run_training(make_options(tmp_path), tmp_path)
    write_options(make_options(tmp_path, **{"train.total_itr": 9}), tmp_path / "run.yml")
    with pytest.raises(SodaError):
        script.run_script(["-opt", "run.yml"], is_train=True)
    assert (tmp_path / "run/models/net_g_latest.pth").exists()


@pytest.mark.parametrize("path", sorted(ROOT.glob("options/**/soda_*.yml")), ids=lambda p: f"{p.parent.name}/{p.name}")
def test_shipped_options_are_valid_and_match_their_test_files(path):
    opt, test = read_options(path), read_options(path.with_name(path.name.replace("soda_", "test_")))
    assert test["network_g"] == opt["network_g"]
    assert test["path"]["pretrain_network_g"] == f"experiments/{opt['name']}/models/net_g_latest.pth"
    set_option(opt, "path.pretrain_network_g", str(path))
    for dataset in opt["datasets"].values():
        dataset |= {key: str(LQ_DIRECTORY) for key in dataset if key.startswith("dataroot")}
    assert validate_options(opt)["train"]["teacher"]["views"] == 8


@pytest.mark.parametrize("path", sorted(ROOT.glob("options/soda_*.yml")), ids=lambda path: path.name)
def test_commented_block_matches_default_preset(path):
    comment = path.read_text().partition("# train:\n")[2].partition("\n\n")[0]
    lean = parse_yaml("\n".join(line[1:] for line in comment.splitlines()), "comment")
    assert {key: lean[key] for key in lean if key != "total_iter"} == read_options(ASSETS / "preset_default.yml")[
        "train"
    ]


def test_options_page_is_current(tmp_path):
    run_command([sys.executable, ROOT / "scripts/options_page.py", "--check"], tmp_path)


def test_all_problems_of_a_converted_basicsr_file_are_reported_at_once(tmp_path):
    dataset = {"type": "PairedImageDataset", "dataroot_lq": str(LQ_DIRECTORY), "gt_size": 96, "filename_tmpl": "{}"}
    changes = {"datasets.train": dataset, "path.strict_load_g": False, "train.net_d_iters": 1, "network_g.feat": 8}
    with pytest.raises(SodaError) as raised:
        validate_options(make_options(tmp_path, **changes, **{"train.pixel_opt.loss_wieght": 1}))
    assert {line.partition(":")[0] for line in str(raised.value).splitlines()} == {
        *("datasets.train.type", "datasets.train.gt_size", "datasets.train.filename_tmpl", "path.strict_load_g"),
        *("train.net_d_iters", "network_g.feat", "train.pixel_opt.loss_wieght"),
    }


def test_saved_options_are_commented_and_train_like_adapt(tmp_path):
    assert main(["adapt", "starter", str(LQ_DIRECTORY), "--iters", "3", "--save-options", "mine.yml"]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["mine.yml"]
    assert "# The decay of Eq. 4." in (tmp_path / "mine.yml").read_text()
    script.run_script(["-opt", "mine.yml"], is_train=True)
    expected = torch.load(sodasr_plugin.adapt("starter", LQ_DIRECTORY, "out", iters=3).weights)["params"]
    assert_same(torch.load("experiments/adapted/models/net_g_latest.pth")["params"], expected)
