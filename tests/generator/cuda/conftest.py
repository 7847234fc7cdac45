import pytest


@pytest.fixture
def on_gpu(kernels):
    """A GPU takes real shapes, and the interpreter the smallest that reach the same code."""
    return kernels.device.type == "cuda"


@pytest.fixture
def unsettled(kernels, on_gpu, monkeypatch):
    """Runs a call again and again, under whatever changes must move no bit of its results.

    The scratch holds rubbish. A GPU has many tries at a race, and the interpreter, which runs one
    program at a time, takes them in reverse.
    """

    def results(run):
        with monkeypatch.context() as patch:
            if not on_gpu:
                from tests.generator.cuda.interpreter import reverse_programs

                reverse_programs(patch)
            for byte in (0xFF, 0x7F, 0x01) * 4 if on_gpu else (0x7F,):
                kernels._scratch.fill_(byte)
                yield run()
        assert not kernels._arrivals.any()

    return results
