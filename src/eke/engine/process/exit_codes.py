"""Explains a process's exit code."""

import contextlib
import signal

_SIGNALS = {
    "SIGABRT": "it stopped itself, as on a failed assertion or a GPU error",
    "SIGSEGV": "it touched memory that was not its own",
    "SIGBUS": "a mapped file, such as the model, shrank or could not be read",
    "SIGILL": "the build uses instructions that this CPU lacks",
    "SIGFPE": "it divided an integer by zero",
    "SIGKILL": "another program killed it, or the kernel did for lack of memory",
    "SIGTERM": "another program asked it to stop",
}
_WINDOWS = {
    0xC0000005: _SIGNALS["SIGSEGV"],
    0xC0000006: _SIGNALS["SIGBUS"],
    0xC0000017: "it ran out of memory",
    0xC000001D: _SIGNALS["SIGILL"],
    0xC0000094: _SIGNALS["SIGFPE"],
    0xC00000FD: "its stack overflowed",
    0xC000012D: "it ran out of memory and paging file",
    0xC0000135: "a DLL is missing",
    0xC000013A: "it got Ctrl-C",
    0xC0000374: "its heap was corrupt",
    0xC0000409: "a generic abort, which names no cause: most often an assertion or a GPU error",
    0xE06D7363: "a C++ exception was not caught",
}


def signal_name(code: int) -> str | None:
    with contextlib.suppress(ValueError):
        return signal.Signals(-code).name
    return None


def describe_exit(code: int) -> str:
    if name := signal_name(code):
        return f"died of {name}"
    return f"exited with {code:#x}" if code > 0xFFFF else f"exited with status {code}"


def meaning(code: int) -> str | None:
    return _SIGNALS.get(signal_name(code) or "") or _WINDOWS.get(code)
