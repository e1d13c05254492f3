"""Shows a model an index of its tools, and their schemas only when it looks them up."""

from eke.lazytools.catalogue import Catalogue
from eke.lazytools.exchange import Exchange
from eke.lazytools.hidden import HiddenTurns
from eke.lazytools.toolbox import Toolbox

__all__ = ["Catalogue", "Exchange", "HiddenTurns", "Toolbox"]
