import pytest


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the backend that the generator's tests use")


def pytest_ignore_collect(collection_path, config):
    """The CUDA backend's own tests need Triton, so they run only under `--device cuda`."""
    if collection_path.name in ("cuda", "gpu") and "cuda" not in config.getoption("--device"):
        return True
    return None


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")
