"""Explains what a prompt is made of, and why it misses the cache of an earlier prompt."""

from eke.prompting.breakdown import Breakdown, break_down
from eke.prompting.divergence import Divergence, diverge
from eke.prompting.renderer import Renderer
from eke.prompting.templates import TemplateReport, check_template

__all__ = [
    "Breakdown",
    "Divergence",
    "Renderer",
    "TemplateReport",
    "break_down",
    "check_template",
    "diverge",
]
