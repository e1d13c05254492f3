"""Lets long jobs tell their caller what is happening."""

from eke.findings import Finding


class Progress:
    """Ignores everything. Override what you want to show; calls may come from any thread."""

    def doing(self, text: str, fraction: float | None = None) -> None:
        """Reports what is under way now, with the share of the whole job that is done, if known."""

    def note(self, text: str) -> None:
        """Reports a result that is worth keeping on the screen."""

    def found(self, finding: Finding) -> None:
        self.note(f"{finding.severity}: {finding}")


QUIET = Progress()
