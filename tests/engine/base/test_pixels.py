import numpy as np

from ganforge.base.pixels import sheet


def test_a_sheet_fills_rows_first_and_leaves_the_rest_white():
    images = np.arange(3, dtype=np.uint8).reshape(3, 1, 1, 1).repeat(2, axis=2)
    gap = [255] * 6
    assert sheet(images)[..., 0].tolist() == [[0, 0, 255, 255, 1, 1], gap, gap, [2, 2, 255, 255, 255, 255]]
