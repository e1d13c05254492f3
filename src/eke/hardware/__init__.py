"""Facts about this machine."""

from eke.hardware.gpu import Gpu
from eke.hardware.machine import Machine, detect_machine

__all__ = ["Gpu", "Machine", "detect_machine"]
