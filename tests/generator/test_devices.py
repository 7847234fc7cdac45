"""Which device is picked, on machines made of a few files and a pretended torch.cuda."""

import importlib.util
import sys
from types import ModuleType
from unittest.mock import Mock

import pytest
import torch

from lockstep._service.startup import StartupError
from lockstep_generator.kernels import gpus, load_kernels
from lockstep_generator.kernels.cpu import backend

H100, A100, T4 = (9, 0), (8, 0), (7, 5)
DRIVER = {"dev/nvidia3": ""}
OLD_DRIVER = (
    "The NVIDIA driver on your system is too old (found version 11040). Please update your GPU"
)


def pci(vendor, kind):
    return {"sys/bus/pci/devices/0/vendor": vendor, "sys/bus/pci/devices/0/class": kind}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def pretend(cards=(), files=DRIVER, cuda="13.0", triton="3.6.0", error="", visible=None):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(gpus, "_ROOT", tmp_path)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cards))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_capability", cards.__getitem__)
        monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=RuntimeError(error)))
        module = ModuleType("triton")
        module.__version__, module.__spec__ = (
            triton,
            importlib.util.spec_from_loader("triton", None),
        )
        monkeypatch.setitem(sys.modules, "triton", module if triton else None)
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        # Each backend stands for the device that it was given.
        monkeypatch.setattr(backend, "CpuKernels", lambda _threads: "cpu")
        cuda_modules = {"backend": Mock(CudaKernels=str), "device": Mock(Gpu="cuda:{}".format)}
        for name, stand_in in cuda_modules.items():
            monkeypatch.setitem(sys.modules, f"lockstep_generator.kernels.cuda.{name}", stand_in)

    return pretend


@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        ({"cuda": None}, "this build of torch has no CUDA"),
        ({"cuda": None, "files": {"proc/driver/nvidia/gpus/0/information": ""}}, "has no CUDA"),
        ({"cuda": None, "files": {"usr/lib/wsl/lib/libcuda.so.1": ""}}, "has no CUDA"),
        ({"error": OLD_DRIVER}, "driver on your system is too old (found version 11040))"),
        ({"error": "No CUDA GPUs are available", "visible": ""}, "CUDA_VISIBLE_DEVICES=''"),
        ({"error": "No CUDA GPUs are available", "visible": "4"}, "CUDA_VISIBLE_DEVICES='4'"),
        ({"files": pci("0x10de\n", "0x030200\n")}, "NVIDIA's driver is not loaded"),
        ({"cuda": None, "files": {"dev/kfd": ""}}, "only NVIDIA GPUs are supported"),
        ({"cards": [T4], "files": {}}, "compute capability is 7.5 and the kernels need 8.0"),
        ({"cards": [H100], "triton": None}, "Triton is not installed (in your clone"),
        ({"cards": [H100], "triton": "3.5.1"}, "Triton is 3.5.1 and the kernels need 3.6"),
    ],
)
def test_a_gpu_that_cannot_be_used(machine, caplog, setup, reason):
    machine(**setup)
    with pytest.raises(StartupError, match=r"^--device cuda cannot be used: ") as refusal:
        load_kernels("cuda")
    assert reason in str(refusal.value)
    assert (load_kernels("cpu"), caplog.records) == ("cpu", [])
    assert load_kernels("auto") == "cpu"
    (warning,) = caplog.records
    assert (warning.levelname, reason in warning.message) == ("WARNING", True)
    assert gpus.gpus_for_replicas() == []


@pytest.mark.parametrize("files", [{}, pci("0x10de", "0x020000"), pci("0x1a03", "0x030000")])
def test_with_no_gpu_there_is_nothing_to_warn_of(machine, caplog, files):
    machine(files=files)
    assert (load_kernels("auto"), caplog.records) == ("cpu", [])
    with pytest.raises(StartupError, match="no NVIDIA GPU was found"):
        load_kernels("cuda")


@pytest.mark.parametrize("triton", ["3.6.0", "3.10.0+git1a2b", "4.0"])
def test_the_first_usable_gpu_is_taken_unless_one_is_named(machine, triton):
    machine([T4, H100, A100], triton=triton, visible="2,0,5")
    assert [load_kernels(it) for it in ("auto", "cuda", "cuda:2")] == ["cuda:1", "cuda:1", "cuda:2"]
    with pytest.raises(StartupError, match=r"compute capability is 7\.5"):
        load_kernels("cuda:0")
    with pytest.raises(StartupError, match="last GPU is cuda:2, with CUDA_VISIBLE_DEVICES='2,0,5'"):
        load_kernels("cuda:3")


def test_replicas_get_gpus_that_give_the_same_bits(machine):
    machine([T4, H100, A100, H100])
    assert gpus.gpus_for_replicas() == [1, 3]
