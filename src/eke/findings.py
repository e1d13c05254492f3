"""Things that eke noticed and the user should know."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    id: str
    severity: Literal["error", "warning", "info"]
    evidence: str
    advice: str

    def __str__(self) -> str:
        return f"{self.evidence} {self.advice}".strip()
