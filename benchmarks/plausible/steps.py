"""The steps that programs are made of. Each adds a line or a few, or none if it does not suit the running value."""

import math

from .draft import Draft
from .program import BATCH

ACTIVATIONS = (
    *("x.relu()", "F.gelu(x)", "F.silu(x)", "x.tanh()", "x.sigmoid()", "F.leaky_relu(x, 0.2)", "F.hardswish(x)"),
    *("F.gelu(x, approximate='tanh')", "F.softplus(x)", "x.clamp(-1, 1)", "x * 0.5 + 1", "x.abs().log1p()"),
)


def some_axes(draft: Draft) -> tuple[int, ...]:
    """Any axes but all of them, and most often the last."""
    rank = draft.x.dim()
    if draft.chance(0.3):
        return (rank - 1,)
    return tuple(sorted(draft.rng.sample(range(rank), draft.rng.randint(1, rank - 1))))


def broadcast_shape(draft: Draft) -> list[int]:
    kept = some_axes(draft)
    return [size if axis in kept else 1 for axis, size in enumerate(draft.shape)][kept[0] :]


def is_spatial(draft: Draft, smallest: int = 8) -> bool:
    """Whether the value is a batch of channels over one to three dimensions."""
    return 3 <= draft.x.dim() <= 5 and draft.shape[0] % BATCH == 0 and min(draft.shape[2:]) >= smallest


def activation(draft: Draft) -> None:
    draft.write(f"x = {draft.pick(*ACTIVATIONS)}")


def broadcast(draft: Draft) -> None:
    form = draft.pick("x + {}", "x * {}", "x * {} + {}", "x * (1 + {}) + {}", "(x - {}) * {}.sigmoid() + {}")
    names = [draft.argument(stem, broadcast_shape(draft)) for stem in "abc"[: form.count("{}")]]
    draft.write(f"x = {form.format(*names)}")


def mask(draft: Draft) -> None:
    draft.write(f"x = x.masked_fill({draft.argument('mask', broadcast_shape(draft), 'mask')}, 0)")


def residual(draft: Draft) -> None:
    form = draft.pick("x + {}", "x * F.silu({})", "torch.lerp(x, {}, 0.25)", "(x - {}).abs()")
    draft.write(f"x = {form.format(draft.like_x('y'))}")


def gate(draft: Draft) -> None:
    axis = draft.pick(1, -1)
    if draft.shape[axis] % 2 == 0:
        halves = draft.pick(f"x.chunk(2, {axis})", f"x.unflatten({axis}, (-1, 2)).unbind({axis + (axis > 0)})")
        draft.write(f"low, high = {halves}", "x = low * high.sigmoid()")


def rotate(draft: Draft) -> None:
    if draft.shape[-1] % 2 == 0 and draft.x.dim() > 2:
        cos, sin = (draft.argument(stem, (draft.shape[-2], draft.shape[-1] // 2)) for stem in ("cos", "sin"))
        turned = f"(low * {cos} - high * {sin}, low * {sin} + high * {cos})"
        if draft.chance(0.5):
            draft.write("low, high = x.chunk(2, -1)", f"x = torch.cat({turned}, -1)")
        else:
            draft.write("low, high = x[..., ::2], x[..., 1::2]", f"x = torch.stack({turned}, -1).flatten(-2)")


def permute(draft: Draft) -> None:
    rank = draft.x.dim()
    first = 1 if rank > 2 and draft.chance(0.85) else 0
    order = (*range(first), *draft.rng.sample(range(first, rank), rank - first))
    if order != tuple(range(rank)):
        draft.write(f"x = x.permute{order}.contiguous()")


def shuffle(draft: Draft) -> None:
    """Deals one axis into groups, as a channel shuffle or a split into heads does."""
    axis, groups = draft.pick(1, draft.x.dim() - 1), draft.pick(2, 2, 3, 3, 4, 8)
    if draft.shape[axis] % groups == 0 and draft.shape[axis] > groups:
        split = f"x.unflatten({axis}, {draft.pick((groups, -1), (-1, groups))})"
        if axis > 1 and draft.x.dim() == 3 and draft.chance(0.5):
            draft.write(f"x = {split}.transpose(1, 2).contiguous()")
        else:
            draft.write(f"x = {split}.transpose({axis}, {axis + 1}).flatten({axis}, {axis + 1})")


def pixel_shuffle(draft: Draft) -> None:
    factor = draft.pick(2, 2, 3, 4)
    if draft.x.dim() != 4:
        return
    if draft.shape[1] % factor**2 == 0 and draft.chance(0.6):
        draft.write(f"x = F.pixel_shuffle(x, {factor})")
    elif draft.shape[2] % factor == 0 and draft.shape[3] % factor == 0:
        draft.write(f"x = F.pixel_unshuffle(x, {factor})")


def patches(draft: Draft) -> None:
    side = draft.pick(2, 4, 7, 8, 16)
    if draft.x.dim() == 4 and draft.shape[2] % side == 0 and draft.shape[3] % side == 0:
        draft.write(
            f"x = x.unflatten(3, (-1, {side})).unflatten(2, (-1, {side}))",
            f"x = x.permute{draft.pick((0, 2, 4, 3, 5, 1), (0, 2, 4, 1, 3, 5))}.flatten(3).flatten(1, 2)",
        )


def shift(draft: Draft) -> None:
    axis = draft.rng.randrange(1, draft.x.dim())
    if draft.shape[axis] > 3:
        draft.write(f"x = {draft.pick(f'x.flip({axis})', f'x.roll({draft.pick(1, -1, 3)}, {axis})')}")


def join(draft: Draft) -> None:
    axis = draft.pick(1, draft.x.dim() - 1)
    parts = ", ".join(["x", *(draft.like_x("y") for _ in range(draft.pick(1, 1, 2)))])
    interleaved = f"torch.stack(({parts}), {axis + 1}).flatten({axis}, {axis + 1})"
    draft.write(f"x = {draft.pick(f'torch.cat(({parts}), {axis})', interleaved)}")


def pad(draft: Draft) -> None:
    if is_spatial(draft):
        widths = (draft.pick(1, 2, 3),) * 2 * (draft.x.dim() - 2)
        draft.write(f"x = F.pad(x, {widths}, {draft.pick('constant', 'reflect', 'replicate', 'circular')!r})")


def pool(draft: Draft) -> None:
    if not is_spatial(draft):
        return
    rank, kind = draft.x.dim() - 2, draft.pick("max", "avg")
    size, stride, padding = draft.pick((2, 2, 0), (2, 2, 0), (3, 2, 1), (3, 1, 1), (3, 3, 0), (4, 4, 0), (5, 1, 2))
    dilation = ", dilation=2" if kind == "max" and size <= 3 and draft.chance(0.2) else ""
    draft.combines()
    if draft.chance(0.2):
        draft.write(f"x = F.adaptive_{kind}_pool{rank}d(x, {draft.pick(2, 3, 7, min(draft.shape[2:]) // 2)})")
    else:
        draft.write(f"x = F.{kind}_pool{rank}d(x, {size}, {stride}, {padding}{dilation})")


def interpolate(draft: Draft) -> None:
    if not is_spatial(draft):
        return
    rank = draft.x.dim() - 2
    linear = ("linear", "bilinear", "trilinear")[rank - 1]
    mode = draft.pick("nearest", linear, linear, "bicubic" if rank == 2 else "nearest")
    factor = 0.5 if draft.has_grown else draft.pick(2, 2, 2, 1.5, 0.5)
    corners = ", align_corners=True" if mode != "nearest" and draft.chance(0.25) else ""
    draft.has_grown = True
    draft.combines()
    draft.write(f"x = F.interpolate(x, scale_factor={factor}, mode={mode!r}{corners})")


def depthwise(draft: Draft) -> None:
    if not is_spatial(draft) or draft.shape[1] % BATCH == 0:
        return
    rank, channels = draft.x.dim() - 2, draft.shape[1]
    size = draft.pick(*((3, 4, 7, 15), (3, 3, 3, 5, 7), (3,))[rank - 1])
    operands = [draft.argument("weight", (channels, 1, *(size,) * rank))]
    operands += [draft.argument("bias", (channels,))] if draft.chance(0.6) else []
    options = f"stride={draft.pick(1, 1, 1, 2)}, padding={size // 2}, groups={channels}"
    draft.combines()
    draft.write(f"x = F.conv{rank}d(x, {', '.join(operands)}, {options})")


def stencil(draft: Draft) -> None:
    rank = draft.rng.randint(1, min(draft.x.dim(), 3))
    if min(draft.shape[-rank:]) < 8:
        return

    def neighbour(name: str, axis: int, part: str, others: str) -> str:
        return f"{name}[..., {', '.join(part if at == axis else others for at in range(rank))}]"

    draft.combines()
    match draft.pick("padded", "padded", "rolled", "differences"):
        case "padded":
            terms = " + ".join(neighbour("p", axis, part, "1:-1") for axis in range(rank) for part in ("2:", ":-2"))
            draft.write(f"p = F.pad(x, {(1, 1) * rank})", f"x = x + 0.1 * ({terms} - {2 * rank} * x)")
        case "rolled":
            terms = " + ".join(f"x.roll({by}, {-1 - axis})" for axis in range(rank) for by in (1, -1))
            draft.write(f"x = ({terms}) / {2 * rank} - x")
        # Differences along the batch would leave a size that no longer follows it.
        case _ if all(size % BATCH for size in draft.shape[-rank:]):
            corner = neighbour("x", 0, ":-1", ":-1")
            terms = " + ".join(f"({neighbour('x', axis, '1:', ':-1')} - corner).square()" for axis in range(rank))
            draft.write(f"corner = {corner}", f"x = ({terms} + 0.01).sqrt()")


def norm(draft: Draft) -> None:
    """Scales by a statistic of any axes."""
    axes = some_axes(draft)
    if math.prod(draft.shape[axis] for axis in axes) < 3:
        return
    forms = [
        f"x * (x.square().mean({axes}, keepdim=True) + 1e-3).rsqrt()",
        f"(x - x.mean({axes}, keepdim=True)) / (x.var({axes}, keepdim=True) + 1e-3).sqrt()",
        f"x / (x.abs().amax({axes}, keepdim=True) + 0.1)",
        f"x * x.mean({axes}, keepdim=True).sigmoid()",
    ]
    if len(axes) == 1 and draft.shape[axes[0]] < BATCH:
        forms += [f"x.softmax({axes[0]})", f"x.log_softmax({axes[0]})", f"F.normalize(x, dim={axes[0]}, eps=1e-3)"]
    draft.combines(axes)
    draft.write(f"x = {draft.pick(*forms)}")


def layer_norm(draft: Draft) -> None:
    if 8 <= draft.shape[-1] < BATCH:
        name, stems = draft.pick(("layer_norm", ("weight", "bias")), ("rms_norm", ("weight",)))
        operands = ", ".join(draft.argument(stem, draft.shape[-1:]) for stem in stems)
        draft.combines([-1])
        draft.write(f"x = F.{name}(x, {draft.shape[-1:]}, {operands}, eps=1e-3)")


def channel_norm(draft: Draft) -> None:
    if not is_spatial(draft, smallest=2):
        return
    channels, spatial = draft.shape[1], range(2, draft.x.dim())
    weight, bias = (draft.argument(stem, (channels,)) for stem in ("weight", "bias"))
    axes, call = draft.pick(
        ([0, *spatial], f"F.batch_norm(x, None, None, {weight}, {bias}, training=True, eps=1e-3)"),
        ([1, *spatial], f"F.group_norm(x, {math.gcd(channels, draft.pick(8, 32))}, {weight}, {bias}, eps=1e-3)"),
        (spatial, f"F.instance_norm(x, weight={weight}, bias={bias}, eps=1e-3)"),
    )
    draft.combines(axes)
    draft.write(f"x = {call}")


def scan(draft: Draft) -> None:
    axis = draft.pick(1, -1, -1)
    if draft.shape[axis] < BATCH:
        draft.combines([axis])
        draft.write(f"x = x.cumsum({axis})")


def reduction(draft: Draft) -> None:
    """The last step of a program."""
    axes = tuple(range(draft.x.dim())) if draft.chance(0.1) else some_axes(draft)
    count = math.prod(draft.shape[axis] for axis in axes)
    if count < 2:
        return
    # A long sum overflows float16.
    total = "sum" if count < 4096 else "mean"
    draft.combines()
    match draft.pick("one", "one", "one", "several", "of two inputs"):
        case "one":
            draft.write(f"x = x.{draft.pick(total, total, 'amax', 'var', 'logsumexp', 'square().mean')}({axes})")
        case "several":
            draft.results = [f"x.mean({axes})", f"x.{draft.pick('amax', 'var', 'abs().mean')}({axes})"]
        case _:
            y = draft.like_x("y")
            draft.results = [f"({product}).{total}({axes})" for product in (f"x * {y}", "x * x", f"{y} * {y}")]
