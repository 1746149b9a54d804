"""The flags of each command. They map to the keyword arguments of the function of the same name."""

from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction

import sodasr_plugin

_CHECKPOINT_HELP = "a .pth or .safetensors file, or a name: RealESRGAN_x4plus, realesr-general-x4v3, starter and others"


def build_parser() -> ArgumentParser:
    top = ArgumentParser(prog="sodasr", description="Adapt a super-resolution network to your camera.")
    top.add_argument("--version", action="version", version=sodasr_plugin.__version__)
    commands = top.add_subparsers(dest="command", required=True)

    def add_command(name: str, summary: str, out: str) -> ArgumentParser:
        task = commands.add_parser(name, help=summary, description=summary, argument_default=SUPPRESS)
        if name != "enhance":
            task.add_argument("checkpoint", metavar="CHECKPOINT", help=_CHECKPOINT_HELP)
        if name != "export":
            task.add_argument(
                "photos", metavar="PHOTOS", help="a photo or video, a directory of them, or a BasicSR LMDB"
            )
        task.add_argument("-o", "--out", required=name != "adapt", help=out)
        task.add_argument(
            "--overwrite", action="store_true", help="replace earlier results; edited files are backed up"
        )
        return task

    photos_out = "the directory for the results or, for one photo, a file such as big.jpg"
    enhance = add_command("enhance", "upscale a tree of photos and videos, adapting to each camera in it", photos_out)
    enhance.add_argument(
        "--model", metavar="NAME_OR_FILE", help=f"{_CHECKPOINT_HELP} (default: the first, and for videos the second)"
    )
    _add_adaptation_arguments(enhance)
    _add_output_arguments(enhance, "each photo's own")
    enhance.add_argument(
        "--keep-noise", type=float, metavar="F", help="the fraction of the input's noise to keep (default: 0)"
    )
    enhance.add_argument(
        "--preview", action="store_true", help="adapt and write only the report; a full run reuses the networks"
    )

    adapt = add_command(
        "adapt", "adapt a network to photos; run it again to continue or extend", "the directory for the results"
    )
    _add_adaptation_arguments(adapt)
    adapt.add_argument("--recipe", choices=["default", "paper"], help="our preset, or the paper's method alone")
    adapt.add_argument(
        "--test-pairs", nargs=2, metavar=("LR", "HR"), help="directories to score on, and never to train on"
    )
    adapt.add_argument("--save-options", metavar="FILE", help="write a commented options file, and train nothing")
    adapt.add_argument("--lpips", action="store_true", help="also score LPIPS and DISTS, which need VGG-16")
    adapt.add_argument(
        "--set", dest="overrides", action="append", metavar="KEY=VALUE",
        help="override any option, as in train.optim_g.lr=1e-4; may be repeated",
    )  # fmt: skip

    upscale = add_command("upscale", "upscale photos with a network as it is; run it again to continue", photos_out)
    _add_output_arguments(upscale, "png")

    export = add_command(
        "export", "convert a network for Upscayl (ncnn), ONNX tools or chaiNNer", "a file or a directory"
    )
    export.add_argument("--to", required=True, choices=["onnx", "ncnn", "safetensors"])
    export.add_argument("--fp16", action="store_true", help="ONNX weights and arithmetic in half precision")

    for task in (adapt, upscale):
        task.add_argument(
            "--recursive", action="store_true", help="search subdirectories even if PHOTOS itself holds photos"
        )
    for task in (enhance, adapt, upscale):
        task.add_argument("--device", choices=["auto", "cpu", "cuda", "mps"])
        task.add_argument("--precision", choices=["auto", "fp32", "bf16"])
    for task in (enhance, adapt, upscale, export):
        task.add_argument("--network", metavar="YAML", help="network_g, if it cannot be detected: '{type: EDSR, ...}'")
        task.add_argument(
            "--arch", metavar="FILE.py", help="a Python file that registers your own network, loss or degradation"
        )
    for name in ("train", "test"):
        commands.add_parser(name, help=f"BasicSR's {name}.py, from the working directory: -opt FILE", add_help=False)
    return top


def _add_adaptation_arguments(task: ArgumentParser) -> None:
    task.add_argument(
        "--look", choices=["auto", "faithful", "crisp"],
        help="faithful has the highest PSNR; crisp has fine texture; auto is crisp for a GAN-trained network",
    )  # fmt: skip
    task.add_argument(
        "--strength", type=float, metavar="S", help="interpolate between the source (0) and the adapted network (1)"
    )
    task.add_argument(
        "--fast", action=BooleanOptionalAction,
        help="distill the network into a compact one (default: for large groups in `enhance` on a CPU without --model)",
    )  # fmt: skip
    task.add_argument(
        "--student", metavar="NAME_OR_FILE", help="what --fast starts from (default: realesr-animevideov3)"
    )
    task.add_argument(
        "--iters", type=int, metavar="N", help="total iterations (default: chosen for the network and device)"
    )
    task.add_argument("--seed", type=int, metavar="N")
    task.add_argument(
        "--vgg", metavar="FILE", help="VGG-16 weights for crisp, --fast and --lpips, instead of a download"
    )


def _add_output_arguments(task: ArgumentParser, default_format: str) -> None:
    task.add_argument("--format", metavar="{png,jpg,tif,webp}", help=f"default: {default_format}")
    task.add_argument("--quality", type=int, metavar="Q", help="of JPEG, WebP and video, 1 to 100 (default: 92)")
    task.add_argument(
        "--scale",
        type=float,
        metavar="N",
        help="the scale factor (default: the network's); above that, in several passes",
    )
    task.add_argument("--width", type=int, metavar="N", help="the output width in pixels, instead of --scale")
    task.add_argument(
        "--height", type=int, metavar="N", help="the output height; with --width, the output fits inside both"
    )
    task.add_argument("--start", metavar="TIME", help="where videos start, in seconds or [HH:]MM:SS")
    task.add_argument("--duration", metavar="TIME", help="how much of each video to upscale")
    task.add_argument(
        "--dry-run",
        action="store_true",
        help="print the outputs and the estimated time and disk use, and write nothing",
    )
    task.add_argument("--strip-metadata", action="store_true", help="leave out EXIF, XMP and IPTC; colors are kept")
    task.add_argument("--tile", type=int, metavar="N", help="the tile size in input pixels; 0 disables tiling")
