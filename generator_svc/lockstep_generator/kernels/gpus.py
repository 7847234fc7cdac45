"""Which GPUs the CUDA backend can use, and why it cannot use the others."""

import importlib.util
import os
import re
import warnings
from contextlib import suppress
from pathlib import Path

import torch

from lockstep._service.hub import first_line

_LEAST_CAPABILITY = (8, 0)
_LEAST_TRITON = (3, 6)
_ROOT = Path("/")
# What NVIDIA's driver leaves on Linux, in a container, and under WSL.
_DRIVER_FILES = ("proc/driver/nvidia/gpus/*", "dev/nvidia[0-9]*", "usr/lib/wsl/lib/libcuda.so*")
_NVIDIA_PCI_VENDOR, _DISPLAY_PCI_CLASS = "0x10de", "0x03"


def usable_gpus() -> list[int]:
    """As torch numbers them, so within CUDA_VISIBLE_DEVICES."""
    if _cuda_obstacle():
        return []
    return [index for index in range(torch.cuda.device_count()) if not gpu_obstacle(index)]


def gpus_for_replicas() -> list[int]:
    """Those of the first usable GPU's architecture, since another's answers differ in bits."""
    capabilities = {index: torch.cuda.get_device_capability(index) for index in usable_gpus()}
    first = next(iter(capabilities.values()), None)
    return [index for index, capability in capabilities.items() if capability == first]


def gpu_obstacle(index: int) -> str | None:
    """Why the CUDA backend cannot run on this GPU, if it cannot."""
    if obstacle := _cuda_obstacle():
        return obstacle
    if index >= (count := torch.cuda.device_count()):
        return f"the last GPU is cuda:{count - 1}{_visibility()}"
    if (capability := torch.cuda.get_device_capability(index)) < _LEAST_CAPABILITY:
        found, least = _dotted(capability), _dotted(_LEAST_CAPABILITY)
        return f"the GPU's compute capability is {found} and the kernels need {least}"
    return triton_obstacle()


def triton_obstacle() -> str | None:
    advice = "in your clone of Lockstep, run pip install '.[generator,cuda]'"
    if importlib.util.find_spec("triton") is None:
        return f"Triton is not installed ({advice})"
    try:
        version: str = importlib.import_module("triton").__version__
    except Exception as error:  # Its native library fails in many ways.
        return f"Triton cannot be imported ({first_line(error)})"
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _LEAST_TRITON:
        return f"Triton is {version} and the kernels need {_dotted(_LEAST_TRITON)} ({advice})"
    return None


def machine_has_gpu() -> bool:
    """Whether or not torch can see it."""
    return _has_nvidia_driver() or _has_nvidia_card() or _has_other_gpu() or _torch_sees_gpu()


def _cuda_obstacle() -> str | None:
    """Why torch can use no GPU at all, if it cannot."""
    if torch.version.cuda is not None and _torch_sees_gpu():
        return None
    driver, card = _has_nvidia_driver(), _has_nvidia_card()
    if not (driver or card) and _has_other_gpu():
        return "only NVIDIA GPUs are supported"
    if torch.version.cuda is None:
        return f"this build of torch has no CUDA (it is {torch.__version__})"
    if driver:
        return f"CUDA {torch.version.cuda} cannot start ({_why_cuda_fails()}){_visibility()}"
    if card:
        return "NVIDIA's driver is not loaded, or this container was not given the GPU"
    return "no NVIDIA GPU was found"


def _why_cuda_fails() -> str:
    """In torch's words: a driver that is too old, say."""
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        return first_line(error).partition(". Please")[0]
    return "torch sees no GPU"


def _torch_sees_gpu() -> bool:
    with warnings.catch_warnings(action="ignore"):  # The obstacle says the same in one line.
        return torch.cuda.is_available()


def _visibility() -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return "" if visible is None else f", with CUDA_VISIBLE_DEVICES={visible!r}"


def _has_nvidia_driver() -> bool:
    return any(any(_ROOT.glob(pattern)) for pattern in _DRIVER_FILES)


def _has_nvidia_card() -> bool:
    for device in _ROOT.glob("sys/bus/pci/devices/*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(_NVIDIA_PCI_VENDOR) and kind.startswith(_DISPLAY_PCI_CLASS):
                return True
    return False


def _has_other_gpu() -> bool:
    """AMD's, or Apple's."""
    return (_ROOT / "dev/kfd").exists() or torch.backends.mps.is_available()


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
