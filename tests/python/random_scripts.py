"""Seeded scripts of what users do around `torch.compile`: a function, the inputs of several calls, and backward passes.

Every value has the shape (batch, heads, n, n), so that any step fits after any other.
"""

import contextlib
import random
from dataclasses import dataclass, replace

import numpy
import torch
import torch.nn.functional as F  # noqa: F401  The scripts use it.
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint  # noqa: F401

from harness import seed_for

# The memory that tensors of the running script have borrowed, each with no other reference from PyTorch.
BORROWED = []


def borrow(tensor, lender="numpy"):
    if tensor.is_cuda:
        return tensor.clone()
    BORROWED.append(array := tensor.detach().numpy().copy(order="K"))
    if lender == "buffer" and array.flags.c_contiguous:
        return torch.frombuffer(array.data, dtype=tensor.dtype).view(tensor.shape).detach()
    return torch.from_dlpack(array) if lender == "dlpack" else torch.from_numpy(array)


@torch.library.custom_op("random_scripts::halve_", mutates_args=())
def halve_(x: torch.Tensor) -> torch.Tensor:
    return x / 2


@torch.library.custom_op("random_scripts::add_into", mutates_args=("total",))
def add_into(x: torch.Tensor, total: torch.Tensor) -> None:
    total += x.sin()


@torch.library.custom_op("random_scripts::table_like", mutates_args=())
def table_like(x: torch.Tensor) -> torch.Tensor:
    return borrow(torch.arange(x.numel(), dtype=x.dtype, device=x.device).cos().view(x.shape))


halve_.register_fake(lambda x: x / 2)
halve_.register_autograd(lambda _, gradient: gradient / 2)
table_like.register_fake(lambda x: x.new_empty(x.shape))


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        result = x * y
        result += x
        return result

    @staticmethod
    def backward(ctx, gradient):
        x, y = ctx.saved_tensors
        return gradient * (y + 1), gradient * x


# Each computes {v} from the earlier values {x} and {y}.
ARITHMETIC = [
    "{v} = {x}.sin()",
    "{v} = {x}.tanh().exp()",
    "{v} = F.elu({x})",
    "{v} = {x} + {y}",
    "{v} = {x} * {y}",
    "{v} = {x} * {y}",
    "{v} = {x}.copysign(w.detach())",
    "{v} = ({x} @ {y}).tanh()",
    "{v} = {x}.softmax({dim})",
    "{v} = {x}.log_softmax({dim}) * {y}",
    "{v} = F.layer_norm({x} + w, {x}.shape[-1:], eps=0.1)",
    "{v} = {x} - {y}.mean({dim}, keepdim=True)",
    "{v} = {x}.roll(1, {dim})",
    "{v} = F.pad({x}, (1, 0, 0, 1), 'reflect')[..., 1:, 1:] * 2",
    "{v} = F.interpolate({x}, scale_factor=2, mode='bilinear')[..., ::2, 1::2] * 2",
    "{v} = {x}.where(keep, {y})",
    "{v} = {x} + step * 6364136223846793005 % 1000003 % 5",
]
VIEWS = [
    "{v} = {x}.transpose(2, 3)",
    "{v} = {x}.view_as({x})",
    "{v} = {x}.contiguous()",
    "{v} = {x}.detach()",
    "{v} = F.dropout({x}, training=False)",
    "{v} = {x}.detach().view(BITS).view({x}.dtype)",
]
UPDATES = [
    "{v} = {x} * 2; {v}[..., 1:].mul_(0.5)",
    "{v} = {x} + 1; {v}.transpose(2, 3).add_({y})",
    "{v} = {x}.detach() * 2; {v}.view(BITS)[..., 0].zero_()",
]
CUSTOM = [
    "{v} = halve_({x}) + {x}",
    "{v} = {x}.detach() + 1; add_into({y}.detach(), {v})",
    "{v} = {x} * table_like({y}.detach())",
    "{v} = Gate.apply({x}.sin(), {y})",
    "{v} = checkpoint(lambda x, y: (x @ y).sin(), {x}, {y}, use_reentrant=False)",
]
INPUT_UPDATES = [
    "a.add_(1)",
    "a[..., 1:].mul_(2)",
    "a.add_(b.flip(3))",
    "b.mul_(-1); a.add_(0.5)",
    "i = keep[0, :1].long(); a[:, :, i] = a[:, :, i + 1] * 2 + a[:, :, i]",
    "a.diagonal(0, 2, 3).mul_(2); a[:, :, 0] += a[:, :, 1]; a[..., 2] -= 1",
    "a[0, 0] += 1; a.index_add_(3, keep[0, :2].long(), b[..., :2] * 2)",
]

# Each makes {m}. The edits come before the attention, and the afterthoughts after it.
MASKS = [
    "{m} = torch.ones({n}, {n}, dtype=torch.bool, device=a.device)",
    "{m} = torch.ones({n}, {n}, dtype=torch.bool, device=a.device).tril()",
    "{m} = torch.arange({n}, device=a.device)[:, None] >= torch.arange({n}, device=a.device)",
    "{m} = keep[:, :1].expand({n}, {n})",
    "{m} = keep[:1].expand({n}, {n})",
]
MASK_EDITS = [
    "{m}.data[:, 1] = False",
    "{m}.t()[1].detach().fill_(False)",
    "{m}.data.logical_and_(keep)",
    "{m}[0] = True",
]
AFTERTHOUGHTS = ["{m}.t_()", "{v} = {v} * 1; {m}.unsqueeze_(0)"]
SCALES = [None, None, None, 0.7, -0.3, 0.0]

LAYOUTS = [(0, 1, 2, 3), (0, 1, 2, 3), (0, 2, 3, 1), (0, 1, 3, 2)]
OWNERS = ["torch", "numpy", "buffer", "dlpack"]
BACKWARDS = ["plain", "plain", "twice", "negated", "offloaded", "deferred", "changed"]


@dataclass(frozen=True)
class Call:
    batch: int
    owner: str
    distance: int | None
    """How many elements after `a` the input `b` starts, if they share a storage."""
    backward: str


@dataclass(frozen=True)
class Script:
    seed: int
    lines: tuple[tuple[str, str], ...]
    """Each with what stands in for it when it is left out."""
    results: tuple[str, ...]
    calls: tuple[Call, ...]
    side: int
    layout: tuple[int, ...]
    dtype: torch.dtype
    differentiated: str
    """Which of the inputs `a` and `w` require gradients."""
    dynamic: bool | None

    @property
    def source(self):
        body = [line for line, _ in self.lines] + [f"return {', '.join(self.results)},"]
        return "\n    ".join(["def fn(a, b, w, keep, step):", *body])

    def __str__(self):
        settings = f"n = {self.side}, {self.dtype}, nested as {self.layout}, gradients of {list(self.differentiated)}"
        settings += f", dynamic={self.dynamic}"
        return "\n".join([f"# seed {self.seed}: {settings}", self.source, *(f"# {call}" for call in self.calls)])

    def function(self):
        scope = {**globals(), "BITS": torch.int64 if self.dtype == torch.float64 else torch.int32}
        exec(self.source, scope)
        return scope["fn"]

    def smaller(self):
        for at, (line, stand_in) in enumerate(self.lines):
            if line != stand_in:
                yield replace(self, lines=(*self.lines[:at], (stand_in, stand_in), *self.lines[at + 1 :]))
        for name in ("results", "calls"):
            items = getattr(self, name)
            yield from (replace(self, **{name: items[:at] + items[at + 1 :]}) for at in range(len(items)) if items[1:])


def generate(seed):
    draw = random.Random(seed)
    side, differentiated = draw.choice([3, 4, 8]), draw.choice(["", "w", "w", "w", "aw"])
    values, lines = ["a", "b", "w"], []
    if updates_inputs := draw.random() < 0.3:
        lines.append((draw.choice(INPUT_UPDATES), "pass"))
    for number in range(draw.randint(2, 7)):
        x, y = draw.choice(values[-3:]), draw.choice(values)
        names = {"v": f"v{number}", "m": f"m{number}", "x": x, "y": y, "n": side, "dim": draw.randrange(4)}
        kind = draw.choices([ARITHMETIC, VIEWS, UPDATES, CUSTOM, MASKS, None], [10, 3, 2, 3, 4, 1])[0]
        if kind is None:
            lines.append(("torch._dynamo.graph_break()", "pass"))
            continue
        step = attention(draw) if kind is MASKS else draw.choice(kind)
        lines.append((step.format(**names), "{v} = {x}".format(**names)))
        values.append(names["v"])

    def call():
        overlaps = draw.random() < (0.6 if updates_inputs else 0.1)
        distance = draw.choice([0, 1, side, 2 * side, 10**4]) if overlaps else None
        return Call(draw.choice([2, 2, 2, 3]), draw.choice(OWNERS), distance, draw.choice(BACKWARDS))

    results = (values[-1], *draw.sample(values, draw.randint(0, 2)))
    calls = tuple(call() for _ in range(draw.randint(2, 3)))
    dtype = draw.choice([torch.float64, torch.float64, torch.float32])
    layout, dynamic = draw.choice(LAYOUTS), True if draw.random() < 0.1 else None
    return Script(seed, tuple(lines), results, calls, side, layout, dtype, differentiated, dynamic)


def attention(draw):
    mask = draw.choice(MASKS)
    edits = [draw.choice(MASK_EDITS)] if "expand" not in mask and draw.random() < 0.4 else []
    call = f"{{v}} = F.scaled_dot_product_attention({{x}}, {{y}}, {{x}}, {{m}}, scale={draw.choice(SCALES)})"
    return "; ".join([mask, *edits, call, *([draw.choice(AFTERTHOUGHTS)] if draw.random() < 0.3 else [])])


def make_inputs(script, call, device):
    """`a` and `b`, the leaves whose gradients are wanted, and the memory that `a` and `b` lie in."""
    shape = (call.batch, 2, script.side, script.side)
    like = torch.empty_permuted(shape, script.layout, dtype=script.dtype, device=device)
    if call.distance is None:
        pair = [torch.randn_like(like) for _ in "ab"]
        held = pair if call.owner == "torch" else []
        pair = pair if call.owner == "torch" else [borrow(x, call.owner) for x in pair]
        if "a" not in script.differentiated:
            return list(pair), [], held
        leaf = pair[0].requires_grad_()
        return [leaf * 1, pair[1]], [leaf], held
    leaf = torch.randn(like.numel() + call.distance, dtype=script.dtype, device=device)
    base = leaf.requires_grad_("a" in script.differentiated) * 1
    pair = [base.as_strided(shape, like.stride(), offset) for offset in (0, call.distance)]
    return pair, [leaf] * leaf.requires_grad, [base]


def play(script, fn, device):
    """Yields each thing that the user can observe, with a label."""
    torch.manual_seed(script.seed)
    deferred = []
    for number, call in enumerate(script.calls):
        BORROWED.clear()
        pair, leaves, memory = make_inputs(script, call, device)
        lent = list(BORROWED)
        w = torch.randn(pair[0].shape, dtype=script.dtype, device=device, requires_grad="w" in script.differentiated)
        keep = torch.rand(script.side, script.side, device=device) < 0.7
        # The function gets the only references to its inputs.
        with offloading() if call.backward == "offloaded" else contextlib.nullcontext():
            results = fn(pair.pop(0), pair.pop(0), w, keep, number + 2)
        yield from ((f"call {number}: result {at}", result) for at, result in enumerate(results))
        storages = [x.untyped_storage().data_ptr() for x in (*memory, w, *results)]
        yield f"call {number}: sharing", [storages.index(own) for own in storages]
        yield f"call {number}: identity", [[id(x) for x in (w, *results)].index(id(own)) for own in results]

        roots = [result for result in results if result.requires_grad]
        before = [array.copy() for array in BORROWED]
        if call.backward == "changed" and roots:
            yield f"call {number}: changed", None
            w.detach().mul_(2)
        passes = backward(f"call {number}", call.backward, roots, [w] * w.requires_grad + leaves)
        del results, roots
        if call.backward == "deferred":
            deferred.append(passes)
        else:
            yield from passes
        if call.backward != "changed":
            yield f"call {number}: borrowed memory is intact", all(map(numpy.array_equal, before, BORROWED))
        yield from ((f"call {number}: input {at}", x) for at, x in enumerate([*memory, *map(torch.tensor, lent)]))
    for passes in reversed(deferred):
        yield from passes


def offloading():
    """Keeps each saved tensor as an array, and hands back a tensor that borrows it."""

    def pack(saved):
        if saved.is_cuda:
            return saved.clone()
        BORROWED.append(saved.detach().numpy().copy(order="K"))
        return BORROWED[-1]

    return saved_tensors_hooks(pack, torch.as_tensor)


def backward(label, kind, roots, leaves):
    if not roots:
        return
    seeds = [torch._neg_view(seed_for(root)) if kind == "negated" else seed_for(root) for root in roots]
    for retains in [True, False] if kind == "twice" else [False]:
        gradients = torch.autograd.grad(roots, leaves, seeds, retain_graph=retains, materialize_grads=True)
        yield from ((f"{label}: gradient {at}", x.resolve_neg().contiguous()) for at, x in enumerate(gradients))
