"""Images of one channel or one pixel, whose strides alone say whether what follows them is channels-last."""

import pytest
import torch
import torch.nn.functional as F

from harness import PLACES, channels_last, check

POINTWISE = {
    "relu": F.relu,
    "gelu": F.gelu,
    "by a number": lambda x: x * 2,
    "with itself": lambda x: x + x,
    "with a plane": lambda x: x - x[:1],
    "chosen": lambda x: torch.where(x > 0, x, x.neg()),
    "converted": lambda x: x.bfloat16().to(x.dtype),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("op", POINTWISE.values(), ids=POINTWISE)
def test_a_convolution_of_one_channel(op, dynamic):
    def fn(x, weight):
        return F.conv2d(op(x), weight)

    x, weight = torch.randn(2, 9, 8, 1).movedim(-1, 1), torch.randn(6, 1, 3, 3)
    compiled = PLACES[0].compile(fn, dynamic=dynamic)
    check(PLACES[0], fn, x, weight, left=["aten.convolution"], launches=range(2), compiled=compiled)


@pytest.mark.parametrize("op", POINTWISE.values(), ids=POINTWISE)
def test_a_pooled_pixel_that_is_enlarged_again(place, op):
    def fn(x):
        return F.interpolate(op(F.max_pool2d(x, 6)), size=(6, 6), mode="bilinear")

    check(place, fn, channels_last(2, 8, 6, 6).requires_grad_())
