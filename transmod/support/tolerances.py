"""The tolerances that several layers share. One that a single file needs is named in that file."""

POSITIVE = 1e-300
"""Stands in for zero under a logarithm or in a denominator, and is too small to change any other sum."""
ROUNDING = 1e-12
"""What a few operations on numbers of order one can leave of an exact zero."""
NEGLIGIBLE = 1e-9
"""What sums over many rows or steps can leave of an exact zero, in probabilities, counts and designs."""
COLLINEAR = 1e-7
"""The share of a column's size that may be left by others which span it: about the root of the precision."""
SAME_MAXIMUM = 1e-6
"""How far two converged ascents to one maximum of the log-likelihood can differ."""
OUT_OF_ORDER = -1e-7
"""A probability below this comes from crossed thresholds, and not from rounding."""
INTEGRATION_ERROR = 0.02
"""The same as ``SAME_MAXIMUM`` with random effects, where each value is integrated to about 0.01."""
REPRODUCED = 1e-6
"""How near a model must come to values that the caller fixes. They are rarely typed with more digits."""
