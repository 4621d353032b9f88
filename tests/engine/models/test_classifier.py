import numpy as np
import pytest

from ganforge import Classifier, UserError

FITTING = {"fit": "crop", "resample": "smooth", "background": 255, "white_level": "auto"}


def dark_or_light(side, channels):
    def forward(images):
        return np.eye(2)[(images.mean((1, 2, 3)) > 127).astype(int)]

    return Classifier(forward, (side, side), channels, ("dark", "light"), 0, "numpy", FITTING)


@pytest.mark.parametrize("shape", [(8, 8, 3), (30, 20, 3), (8, 8, 1), (8, 8, 4)])
@pytest.mark.parametrize("channels", [1, 3])
def test_one_image_is_not_read_as_a_batch_of_its_rows(shape, channels):
    model, image = dark_or_light(8, channels), np.full(shape, 200, np.uint8)
    with pytest.raises(UserError, match=r"looks like one image.*image\[None\]"):
        model.classify(image)
    assert model.classify(image[None]).tolist() == [[0, 1]]


@pytest.mark.parametrize(("side", "shape"), [(8, (5, 8, 8)), (8, (5, 20, 30)), (4, (5, 4, 4))])
def test_a_batch_of_grey_images_needs_no_last_axis(side, shape):
    assert dark_or_light(side, 1).classify(np.zeros(shape, np.uint8)).tolist() == [[1, 0]] * 5


def test_a_ragged_list_is_refused():
    with pytest.raises(UserError, match="images must be numbers, all of one shape"):
        dark_or_light(8, 3).classify([np.zeros((side, side, 3), np.uint8) for side in (8, 9)])
