import gc
import hashlib

import pytest
import torch
from hypothesis import settings

from sodasr_plugin.degradation import estimation
from sodasr_plugin.errors import SodaError
from sodasr_plugin.networks.vgg import load_vgg

settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # The same as in the processes that tests start, so that results agree to the last bit.


@pytest.fixture(scope="session", autouse=True)
def _freeze_imported_objects():
    """Otherwise every full garbage collection traverses all of torch."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def _memoize_estimator():
    """Most tests analyze the same demo photos, and the estimator networks are pure functions of their arguments."""
    run_estimator, outputs = estimation._run_estimator, {}

    def run_memoized(gray, *arguments):
        key = (hashlib.sha256(gray.numpy().tobytes()).digest(), *arguments)
        if key not in outputs:
            outputs[key] = run_estimator(gray, *arguments)
        return outputs[key]

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(estimation, "_run_estimator", run_memoized)
        yield


@pytest.fixture(autouse=True)
def _isolate_test(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def vgg16():
    try:
        return load_vgg("vgg16", None)
    except SodaError as error:
        pytest.skip(str(error))
