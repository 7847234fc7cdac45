import os
import shutil

import pytest
import torch

from lockstep_generator.kernels import load_kernels
from tests.support.engines import Workshop
from tests.support.models import edit_weights, write_model


@pytest.fixture(scope="session")
def backend_ready(device):
    """With no GPU, `--device cuda` means Triton's interpreter."""
    with pytest.MonkeyPatch.context() as patch:
        if device.startswith("cuda") and not torch.cuda.is_available():
            patch.setenv("TRITON_INTERPRET", "1")  # Triton reads it on import.
        if device.startswith("cuda") and os.getenv("TRITON_INTERPRET") == "1":
            from tests.generator.cuda.interpreter import mend

            mend(patch)
        yield


@pytest.fixture(scope="session")
def kernels_by_threads(device, backend_ready):
    torch.set_num_threads(1)
    loaded = {threads: load_kernels(device, threads) for threads in (1, 2, 3)}
    yield loaded
    for kernels in loaded.values():
        kernels.close()


@pytest.fixture(scope="session")
def kernels(kernels_by_threads):
    return kernels_by_threads[2]


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return str(write_model(tmp_path_factory.mktemp("target")))


@pytest.fixture(scope="session")
def drafts(tmp_path_factory, target):
    """By name. The good one is the target with noise on its weights."""

    def blur(weights):
        generator = torch.Generator().manual_seed(7)
        for weight in weights.values():
            weight *= 1 + 0.1 * torch.randn(weight.shape, generator=generator)

    good = shutil.copytree(target, tmp_path_factory.mktemp("drafts") / "good")
    useless = write_model(good.with_name("useless"), seed=1, hidden_size=42, num_hidden_layers=1)
    return {
        "none": None,
        "self": target,
        "good": str(edit_weights(good, blur)),
        "useless": str(useless),
    }


@pytest.fixture(scope="session")
def workshop(kernels_by_threads, target):
    return Workshop(kernels_by_threads, target)
