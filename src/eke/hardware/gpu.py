"""NVIDIA cards, through NVML."""

import contextlib
from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: int
    compute: tuple[int, int]
    driver_cuda: tuple[int, int]  # the newest CUDA that the driver runs


def nvidia_gpus() -> tuple[Gpu, ...]:
    """Empty without a working driver. A card that does not answer is left out."""
    import pynvml

    cards = []
    with contextlib.suppress(pynvml.NVMLError), contextlib.ExitStack() as stack:
        pynvml.nvmlInit()
        stack.callback(pynvml.nvmlShutdown)
        cuda = pynvml.nvmlSystemGetCudaDriverVersion()
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                cards.append(
                    Gpu(
                        name=pynvml.nvmlDeviceGetName(handle),
                        memory_bytes=pynvml.nvmlDeviceGetMemoryInfo(handle).total,
                        compute=tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle)),
                        driver_cuda=(cuda // 1000, cuda % 1000 // 10),
                    )
                )
    return tuple(cards)
