import numpy as np

from cpopt.arrays import finite_rows


def test_every_float16_is_judged_as_numpy_judges_it_beside_either_sign():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    rows = np.stack([values, np.full_like(values, 65504), np.full_like(values, -65504)], 1)
    assert (finite_rows(rows) == np.isfinite(values)).all()
    assert (finite_rows(values) == np.isfinite(values)).all()
