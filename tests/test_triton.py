"""The fused GPU networks, against eager fp32. Without a GPU they run in Triton's interpreter."""

import sys
from importlib.util import find_spec

import pytest
import torch
from support import ROOT, run_command

SCRIPT = """
import sys, torch
from support import build_seeded_network, make_arch_config
from sodasr_plugin.inference.backends.fused_networks import FUSED_NETWORKS
from sodasr_plugin.inference.backends.triton_conv import TritonConv

name, device = sys.argv[1:]
sizes = {"num_feat": 32, "num_grow_ch": 32} if name == "RRDBNet" else {"num_feat": 64}
network = build_seeded_network(make_arch_config(name, **sizes)).to(device)
lq = torch.rand(1, 3, 5, 9, device=device)
with torch.no_grad():
    expected = network(lq)
    print(float((FUSED_NETWORKS[name](network, TritonConv)(lq) - expected).abs().max() / expected.std()))
"""


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize("name", ["SRVGGNetCompact", "RRDBNet"])
def test_fused_network_matches_eager(name):
    device, environment = ("cuda", {}) if torch.cuda.is_available() else ("cpu", {"TRITON_INTERPRET": "1"})
    relative_error = run_command([sys.executable, "-c", SCRIPT, name, device], ROOT / "tests", **environment).stdout
    assert float(relative_error.splitlines()[-1]) < 0.01
