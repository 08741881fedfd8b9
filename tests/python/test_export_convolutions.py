"""Convolutions in saved programs, where generated code and a bare product do all the work."""

import platform
import random

import pytest
import torch
from torch import nn
from torch.export import Dim

import primfuse
from exporting import check

IS_X86 = platform.machine() == "x86_64"


@pytest.fixture(autouse=True)
def _without_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def random_layer(draw):
    rank, groups, is_transposed = draw.randint(1, 3), draw.choice([1, 1, 2, 3]), draw.random() < 0.4
    taps, stride, padding, dilation = (
        [draw.randint(*ends) for _ in range(rank)] for ends in ((1, 4), (1, 3), (0, 2), (1, 2))
    )
    settings = {
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "bias": draw.random() < 0.7,
    }
    if is_transposed:
        settings["output_padding"] = [draw.randrange(step) for step in stride]
    channels = [groups * draw.choice([1, 3, 40 // rank]) for _ in range(2)]
    layer = getattr(nn, f"Conv{'Transpose' * is_transposed}{rank}d")(*channels, taps, **settings)
    return layer, torch.randn(draw.randint(1, 3), channels[0], *(draw.randint(7, 11) for _ in range(rank)))


@pytest.mark.parametrize("seed", range(24))
def test_any_window(saved, device, seed):
    layer, x = random_layer(random.Random(seed))
    model, x = nn.Sequential(nn.Tanh(), layer, nn.Softplus()).to(device), x.to(device)
    check(saved(model, (x,)), model, x)


@pytest.mark.parametrize("seed", range(16))
def test_weights_in_panels(saved, device, seed, tmp_path):
    draw = random.Random(seed)
    rank, channels = draw.randint(1, 3), [draw.choice([1, 3, 20, 70]), 16 * draw.choice([1, 2, 3, 4, 8])]
    window = ([draw.randint(*ends) for _ in range(rank)] for ends in ((1, 4), (1, 3), (0, 2), (1, 2)))
    layer = getattr(nn, f"Conv{rank}d")(*channels, *window, bias=draw.random() < 0.7)
    model = nn.Sequential(nn.Tanh(), layer, nn.Softplus()).to(device)
    x = torch.randn(draw.randint(1, 3), channels[0], *(draw.randint(7, 11) for _ in range(rank)), device=device)
    targets = [None, "x86-64-v2", ["cpu", "sm_80"]][seed % 3] if device == "cpu" and IS_X86 else None
    check(saved(model, (x,), target=targets), model, x)
    assert (b"1.weight.panels" in (tmp_path / "model.pfx").read_bytes()) == (device == "cpu")


def test_a_residual_block_needs_a_kernel_for_each_convolution_and_padding(saved):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.wide, self.norm, self.narrow = nn.Conv2d(32, 64, 3, 1, 1), nn.BatchNorm2d(64), nn.Conv2d(64, 32, 1)

        def forward(self, x, weight):
            x = nn.functional.conv2d(x, weight)
            return (x + self.narrow(self.norm(self.wide(x)).relu())).relu().mean((2, 3))

    model, args = Block().eval(), (torch.randn(2, 24, 9, 11), torch.randn(32, 24, 1, 1))
    program = saved(model, args)
    primfuse.reset_stats()
    torch.testing.assert_close(program(*args), model(*args))
    # Those, a copy of the inputs, and the mean.
    assert primfuse.stats().kernels_launched <= 6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_network_at_any_size(saved, device, dtype):
    layers = (
        nn.Conv2d(3, 48, 3, 2, 1),
        nn.BatchNorm2d(48),
        nn.ReLU(),
        nn.Conv2d(48, 40, 1),
        nn.ConvTranspose2d(40, 4, 2, 2),
    )
    model = nn.Sequential(*layers).to(device, dtype).eval()
    shapes = ({0: Dim("images", max=4), 2: Dim.DYNAMIC(min=8, max=40)},)
    program = saved(model, (torch.randn(2, 3, 20, 16, device=device, dtype=dtype),), shapes)
    for images, height in ((1, 9), (4, 40), (2, 20)):
        check(program, model, torch.randn(images, 3, height, 16, device=device, dtype=dtype))


def architecture(name, is_small):
    """That of microsoft/resnet-50, facebook/dinov2-small or openai/whisper-tiny's encoder, and its input's shape."""
    hf = pytest.importorskip("transformers")
    if name == "resnet":
        return hf.ResNetModel(hf.ResNetConfig(depths=[1, 1, 1, 1] if is_small else [3, 4, 6, 3])), (1, 3, 224, 224)
    if name == "dinov2":
        sizes = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518}
        return hf.Dinov2Model(hf.Dinov2Config(num_hidden_layers=1 if is_small else 12, **sizes)), (1, 3, 224, 224)
    config = hf.WhisperConfig(encoder_layers=1 if is_small else 4, decoder_layers=0)
    return hf.WhisperModel(config).encoder, (1, 80, 3000)


@pytest.mark.parametrize("name", ["resnet", "dinov2", "whisper"])
@torch.no_grad()
def test_vision_and_speech(saved, device, name):
    model, shape = architecture(name, is_small=device == "cpu")
    model, x = model.to(device).eval(), torch.randn(shape, device=device)
    got, want = saved(model, (x,))(x)[0], model(x)[0]
    torch.testing.assert_close(got, want, rtol=0, atol=1e-4 * max(1, want.abs().mean().item()))


def test_integers_are_refused_with_their_line(saved):
    with pytest.raises(primfuse.UnsupportedError, match=r"\.py:\d+.*cannot export `aten.convolution"):
        saved(lambda x: nn.functional.conv1d(x, x), (torch.ones(2, 2, 3, dtype=torch.int64),))
