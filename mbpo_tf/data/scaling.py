"""Statistics for standardising columns."""

import numpy as np

# A column that hardly moved so far has a tiny std, and would standardise to millions once it does move.
STANDARDISED_LIMIT = 30.0
LAYER_NORM_EPSILON = 1e-5


def mean_and_std(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Per column, with a std under 1e-12 counted as 1."""
    # In float32, rounding alone gives a constant column a std above the threshold.
    mean, std = rows.mean(axis=0, dtype=np.float64), rows.std(axis=0, dtype=np.float64)
    return mean.astype(np.float32), np.where(std < 1e-12, 1, std).astype(np.float32)
