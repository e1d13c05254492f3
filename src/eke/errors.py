"""Failures that reach the user as one line: the cause, then the fix."""


class EkeError(Exception):
    """eke ran, and the answer is no."""

    exit_status = 1


class BadInput(EkeError):
    """What the user gave cannot work as it is."""

    exit_status = 2


class EngineError(EkeError):
    """llama.cpp refused, died or answered wrongly."""


class EngineTimeout(EngineError):
    """llama.cpp did not finish within its time limit."""


def first_line(error: BaseException) -> str:
    """Cuts another library's error down to fit inside one of eke's."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__
