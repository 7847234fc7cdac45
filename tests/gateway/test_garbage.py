"""What large requests leave behind is freed, however few objects it is."""

import gc
import weakref

import pytest

from lockstep import Client
from lockstep.errors import InvalidRequestError
from tests.support.scripted_gateway import COMPLETIONS


class Leftover:
    def __init__(self):
        self.cycle = self


@pytest.fixture
def leftover():
    """The services run in this process, so only they can collect it."""
    gc.disable()
    yield weakref.ref(Leftover())
    gc.enable()


def test_by_the_gateway(gateway, leftover):
    assert gateway.http.post(COMPLETIONS, content=b" " * 2**22).status_code == 400
    assert leftover() is None


def test_by_a_grpc_service(stack, leftover):
    with Client(**stack.addresses) as client, pytest.raises(InvalidRequestError, match="stop"):
        client.generate("Hi", stop="x" * 2**22, max_tokens=1)
    assert leftover() is None
