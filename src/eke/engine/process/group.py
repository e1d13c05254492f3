"""Ties a child process to eke's life, so that it dies with eke even after SIGKILL."""

import contextlib
import os
import signal
import subprocess
import sys
from typing import Any

if sys.platform == "win32":
    import ctypes
    import struct
    from ctypes import wintypes

    import psutil

    class ProcessGroup:
        """Holds a child in a job object, which Windows kills when its last handle closes."""

        def __init__(self) -> None:
            self._api = ctypes.WinDLL("kernel32", use_last_error=True)
            self._api.CreateJobObjectW.restype = wintypes.HANDLE
            self._job = wintypes.HANDLE(self._api.CreateJobObjectW(None, None))
            extended_limits, kill_on_close = 9, 0x2000
            limits = struct.pack("16xI124x", kill_on_close)  # the 64-bit layout
            if not self._api.SetInformationJobObject(
                self._job, extended_limits, limits, len(limits)
            ):
                raise ctypes.WinError(ctypes.get_last_error())

        def start(self, argv: list[str], **options: Any) -> "subprocess.Popen[bytes]":
            suspended, quota_and_terminate = 0x4, 0x101
            flags = suspended | subprocess.CREATE_NEW_PROCESS_GROUP
            child = subprocess.Popen(argv, creationflags=flags, **options)
            handle = wintypes.HANDLE(self._api.OpenProcess(quota_and_terminate, False, child.pid))
            joined = self._api.AssignProcessToJobObject(self._job, handle)
            self._api.CloseHandle(handle)
            if not joined:
                child.kill()
                raise OSError(0, "Windows would not put it in a job object")
            psutil.Process(child.pid).resume()
            return child

        def ask_to_stop(self) -> None:
            self._api.TerminateJobObject(self._job, 1)

        def cut(self) -> None:
            self._api.CloseHandle(self._job)

else:

    class ProcessGroup:
        """Starts a shell that leads the child's process group and kills it when its input closes.

        Only eke holds the other end of that input, and the system closes it however eke ends.
        Linux's parent-death signal would follow a thread, miss grandchildren and leave out macOS.
        """

        def __init__(self) -> None:
            self._guard = subprocess.Popen(
                ["/bin/sh", "-c", "trap '' HUP INT TERM; echo; read -r line; kill -KILL 0"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                process_group=0,
            )
            assert self._guard.stdout
            self._guard.stdout.readline()  # its trap is set

        def start(self, argv: list[str], **options: Any) -> "subprocess.Popen[bytes]":
            return subprocess.Popen(argv, process_group=self._guard.pid, **options)

        def ask_to_stop(self) -> None:
            self._signal(signal.SIGTERM)

        def cut(self) -> None:
            self._signal(signal.SIGKILL)
            self._guard.communicate()

        def _signal(self, number: int) -> None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, number)
