"""Rewrites of torch's ops into fewer and plainer ones, so that few rules are needed and none is subtle.

Afterwards no op adds a bias to a sum, divides by a count that it takes from a shape, or reads only a tensor's shape.
A rewrite that returns NotImplemented leaves the op as it is.
"""

from autoplan.capture.decompositions import arithmetic, factories, losses, views  # noqa: F401
from autoplan.capture.decompositions.table import DECOMPOSITIONS

__all__ = ["DECOMPOSITIONS"]
