import pytest


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the backend that the generator's tests use")


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")
