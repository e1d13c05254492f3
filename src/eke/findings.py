"""Things that eke noticed and the user should know."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True)
class Finding:
    id: str
    severity: Severity
    evidence: str
    advice: str
    cost: str = ""  # what it is likely to take from the user, where eke can say

    def __str__(self) -> str:
        return f"{self.evidence} {self.advice}".strip()
