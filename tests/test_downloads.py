"""Partial downloads from a loopback server, and the distances built on the downloaded VGG."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from torchmetrics.functional.image import dists

from sodasr_plugin.downloads import download_tensors
from sodasr_plugin.errors import SodaError
from sodasr_plugin.networks.vgg import Dists, Lpips

TENSORS = {"classifier.0": torch.rand(50_000), "features.0": torch.rand(3, 4), "head.0": torch.rand(50_000)}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    content = safetensors.torch.save(TENSORS)
    state = SimpleNamespace(status=206, sent_byte_count=0)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            body = content[start : last + 1] if state.status == 206 else content
            state.sent_byte_count += len(body)
            self.send_response(state.status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr("huggingface_hub.hf_hub_url", lambda *_: f"http://127.0.0.1:{server.server_port}/model")
        monkeypatch.setenv("SODASR_CACHE", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield state
        server.shutdown()


@pytest.mark.parametrize("status", [206, 200], ids=["range honored", "range ignored"])
def test_only_the_requested_tensors_are_downloaded_and_cached(hub, status):
    hub.status = status
    path = download_tensors("local/model", "features.")
    torch.testing.assert_close(safetensors.torch.load_file(path), {"features.0": TENSORS["features.0"]})
    assert status == 200 or hub.sent_byte_count < 1000
    hub.status = 404
    assert download_tensors("local/model", "features.") == path


def test_a_failed_download_reports_the_status_code(hub):
    hub.status = 404
    with pytest.raises(SodaError, match=r"cannot download local/model.*404"):
        download_tensors("local/model", "features.")


@pytest.mark.filterwarnings("ignore")
def test_distances_match_the_libraries_own_classes(vgg16, monkeypatch):
    import lpips

    images, references = torch.rand(2, 2, 3, 40, 36)
    actual = Lpips(None)(images, references), Dists(None)(images, references)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    monkeypatch.setattr("torchvision.models.vgg16", lambda **_: SimpleNamespace(features=vgg16))
    monkeypatch.setattr(dists, "vgg16", lambda **_: SimpleNamespace(features=vgg16))
    expected_lpips = lpips.LPIPS(net="vgg")(images, references, normalize=True).flatten()
    torch.testing.assert_close(actual, (expected_lpips, dists.DISTSNetwork()(images, references)))
