from contextlib import ExitStack
from functools import partial

import pytest

from tests.support.batches import Job
from tests.support.scripted_gateway import gateway_over
from tests.support.scripted_stack import scripted_stack
from tests.support.tool_models import write_tool_tokenizer


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, write = tmp_path_factory.mktemp("hermes"), partial(write_tool_tokenizer, "hermes")
    with scripted_stack(folder, write) as stack, gateway_over(stack) as gateway:
        yield stack, gateway


@pytest.fixture
def stack(served):
    served[0].generator.reset()
    yield served[0]
    served[0].generator.wait_until(running=0)


@pytest.fixture
def generator(stack):
    return stack.generator


@pytest.fixture
def gateway(served, stack):
    return served[1]


@pytest.fixture
def job(gateway, tmp_path):
    return Job(tmp_path, "--url", gateway.http.base_url)


@pytest.fixture
def job_with(stack, tmp_path):
    """The same files, and a gateway of its own that has these settings."""
    with ExitStack() as gateways:

        def job_with(**settings):
            gateway = gateways.enter_context(gateway_over(stack, **settings))
            return Job(tmp_path, "--url", gateway.http.base_url)

        yield job_with
