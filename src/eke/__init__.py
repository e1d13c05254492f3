"""eke gets the most out of old and small hardware for local language models."""

import sys

from eke.compat import OldModules

sys.meta_path.append(OldModules())
