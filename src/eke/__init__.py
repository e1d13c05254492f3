"""eke gets the most out of old and small hardware for local language models."""

import sys

from eke.compat import OldModuleFinder

sys.meta_path.insert(0, OldModuleFinder())
