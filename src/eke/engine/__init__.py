"""All knowledge of llama.cpp."""

from typing import TYPE_CHECKING

from eke import lazy
from eke.engine.find import list_engines, open_engine
from eke.engine.flags import Command, server_command
from eke.engine.kernel import kernel_switch
from eke.engine.probe import Engine

if TYPE_CHECKING:
    from eke.engine.admission import Admission, admit
    from eke.engine.op_admission import admit_kernels
    from eke.engine.server import Server
else:
    __getattr__ = lazy.exports(
        __name__,
        Admission="admission",
        admit="admission",
        admit_kernels="op_admission",
        Server="server",
    )

__all__ = [
    "Admission",
    "Command",
    "Engine",
    "Server",
    "admit",
    "admit_kernels",
    "kernel_switch",
    "list_engines",
    "open_engine",
    "server_command",
]
