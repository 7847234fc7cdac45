import pytest
import torch


@pytest.fixture(params=["bfloat16", "float16", "float32"])
def dtype(request):
    return getattr(torch, request.param)
