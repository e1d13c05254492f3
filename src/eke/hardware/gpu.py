"""Lists the NVIDIA cards through NVML."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: int
    compute: tuple[int, int]
    driver_cuda: tuple[int, int]  # the newest CUDA that the driver runs
    driver: str = ""  # its version


def nvidia_gpus() -> tuple[Gpu, ...]:
    """Lists the cards that answer, which is none without a working driver."""

    def read(nvml: Any, handle: object) -> Gpu:
        cuda = nvml.nvmlSystemGetCudaDriverVersion()
        return Gpu(
            name=nvml.nvmlDeviceGetName(handle),
            memory_bytes=nvml.nvmlDeviceGetMemoryInfo(handle).total,
            compute=tuple(nvml.nvmlDeviceGetCudaComputeCapability(handle)),
            driver_cuda=(cuda // 1000, cuda % 1000 // 10),
            driver=_driver(nvml),
        )

    return _each_card(read)


def nvidia_free_bytes() -> tuple[int, ...]:
    """Reads each card's free memory now, in the order of `nvidia_gpus`."""
    return _each_card(lambda nvml, handle: int(nvml.nvmlDeviceGetMemoryInfo(handle).free))


def _driver(nvml: Any) -> str:
    with contextlib.suppress(nvml.NVMLError):
        return str(nvml.nvmlSystemGetDriverVersion())
    return ""


@contextlib.contextmanager
def nvml_cards() -> Iterator[tuple[Any, list[object]]]:
    """Yields the library, and a handle for each card that answers."""
    import pynvml

    handles = []
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            stack.callback(_shut_down, pynvml)
            for index in range(pynvml.nvmlDeviceGetCount()):
                with contextlib.suppress(pynvml.NVMLError):
                    handles.append(pynvml.nvmlDeviceGetHandleByIndex(index))
        yield pynvml, handles


def _shut_down(nvml: Any) -> None:
    with contextlib.suppress(nvml.NVMLError):
        nvml.nvmlShutdown()


def _each_card(read: Callable[[Any, object], T]) -> tuple[T, ...]:
    answers = []
    with nvml_cards() as (nvml, handles):
        for handle in handles:
            with contextlib.suppress(nvml.NVMLError):
                answers.append(read(nvml, handle))
    return tuple(answers)
