"""This module finishes a pooler's output on the host."""

import numpy as np
from numpy.typing import NDArray

from hpu_mm.pooling_params import PoolingParams

_MIN_LENGTH = 1e-12  # A shorter vector is divided by this number, as in torch's `normalize`.


def finished_vector(raw: NDArray[np.float32], params: PoolingParams, is_score: bool) -> NDArray[np.float32]:
    """Cuts the pooler's output to `dimensions`, and then applies the sigmoid or scales it to unit length."""
    vector = raw[: params.dimensions]
    if not params.use_activation:
        return vector
    wide = vector.astype(np.float64)
    # This form of the sigmoid cannot overflow.
    return (np.exp(-np.logaddexp(0, -wide)) if is_score else _unit(wide)).astype(np.float32)


def _unit(vector: NDArray[np.float64]) -> NDArray[np.float64]:
    return vector / max(float(np.linalg.norm(vector)), _MIN_LENGTH)


def cosine(a: NDArray[np.float32], b: NDArray[np.float32]) -> float:
    """Returns the cosine of the angle between two vectors, which is an embedder's score for their inputs."""
    return float(_unit(a.astype(np.float64)) @ _unit(b.astype(np.float64)))
