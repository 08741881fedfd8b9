"""The families of programs: what each starts from, and which steps it takes."""

import math
import random
from collections.abc import Callable

import torch

from . import steps
from .draft import Draft
from .program import BATCH, Program, Shape

Step = Callable[[Draft], None]

POINTWISE = (steps.activation, steps.activation, steps.broadcast, steps.broadcast, steps.residual, steps.mask)
MOVES = (steps.permute, steps.permute, steps.shuffle, steps.shift, steps.join, steps.gate)
WINDOWS = (steps.pool, steps.pool, steps.interpolate, steps.depthwise, steps.depthwise, steps.stencil, steps.pad)
CHANNELS = (3, 3, 4, 12, 16, 24, 27, 32, 48, 64, 64, 96, 128, 144, 256, 320)
SIDES = (14, 17, 28, 32, 35, 56, 57, 64, 75, 96, 112, 128, 150, 224, 256, 299, 512)
WIDTHS = (64, 80, 96, 128, 197, 256, 384, 512, 768, 1000, 1024, 1025, 1536, 2048, 4096)
SAMPLE_ELEMENTS = 600_000
"""The most that one member of a batch has, so that the CPU's tensors can hold a few."""


def take(draft: Draft, *choices: Step) -> None:
    """Takes one of the steps that suit the running value, if there is one."""
    for step in draft.rng.sample(choices, len(choices)):
        if draft.try_step(step):
            return


def sample(draw: Callable[[], Shape]) -> Shape:
    while math.prod(shape := draw()) > SAMPLE_ELEMENTS:
        pass
    return BATCH, *shape


def chain(draft: Draft, *choices: Step) -> None:
    """A few of `choices` among pointwise steps, and perhaps a reduction."""
    for _ in range(draft.pick(1, 1, 1, 2, 2, 3)):
        if draft.chance(0.4):
            take(draft, *POINTWISE)
        take(draft, *choices)
    reduces = draft.chance(0.25)
    # A program of moves alone could be a view, and cost nothing.
    if not reduces or draft.chance(0.5):
        take(draft, *POINTWISE)
    if reduces:
        take(draft, steps.reduction)


def image(draft: Draft) -> None:
    def draw() -> Shape:
        side = draft.pick(*SIDES)
        return draft.pick(*CHANNELS), side, side if draft.chance(0.7) else draft.pick(*SIDES)

    draft.argument("x", sample(draw), channels_last=draft.chance(0.45))
    shuffles = (steps.pixel_shuffle, steps.pixel_shuffle, steps.patches)
    chain(draft, *WINDOWS, *WINDOWS, *MOVES, *shuffles, steps.norm, steps.norm, steps.channel_norm, steps.channel_norm)


def volume(draft: Draft) -> None:
    shape = sample(lambda: (draft.pick(*CHANNELS), draft.pick(8, 15, 16, 32), *(draft.pick(*SIDES),) * 2))
    draft.argument("x", shape, channels_last=draft.chance(0.3))
    chain(draft, *WINDOWS, steps.permute, steps.norm, steps.channel_norm)


def signal(draft: Draft) -> None:
    draft.argument("x", sample(lambda: (draft.pick(2, *CHANNELS), draft.pick(500, 1024, 2047, 4096, 16000, 44100))))
    chain(draft, *WINDOWS, *MOVES, steps.norm, steps.channel_norm, steps.scan)


def tokens(draft: Draft) -> None:
    def draw() -> Shape:
        length = draft.pick(49, 77, 128, 197, 256, 512, 1024)
        heads = draft.pick(3, 8, 12, 16), length, draft.pick(32, 64, 80, 128, length)
        return heads if draft.chance(0.35) else (length, draft.pick(*WIDTHS))

    draft.argument("x", sample(draw))
    chain(draft, *MOVES, steps.rotate, steps.broadcast, steps.norm, steps.norm, *(steps.layer_norm,) * 3, steps.scan)


def matrix(draft: Draft) -> None:
    draft.argument("x", (BATCH, draft.pick(2, 3, 3, 5, 7, 10, 17, 33, 100, *WIDTHS, 5120, 12288, 32000, 50257)))
    chain(draft, *MOVES, steps.broadcast, steps.stencil, *(steps.norm,) * 3, steps.layer_norm, steps.scan)


def statistics(draft: Draft) -> None:
    rank = draft.pick(1, 2, 2, 3)
    draft.argument("x", sample(lambda: tuple(draft.pick(2, 3, 5, 9, *SIDES, *WIDTHS) for _ in range(rank))))
    for _ in range(draft.pick(0, 1, 2)):
        take(draft, *POINTWISE)
    take(draft, steps.reduction)


def pairs(draft: Draft) -> None:
    """Sums over all pairs of points: of one large cloud, or of each of many small ones."""
    width, count = draft.pick(2, 3, 3, 3, 4, 8), draft.pick(64, 200, 256)
    cloud = (BATCH,) if draft.chance(0.6) else (BATCH, count)
    draft.argument("x", (*cloud, width))
    draft.one_pass = False
    name, draft.results = draft.pick(
        ("forces", ["(d * (r + 0.5).pow(-1.5).unsqueeze(-1)).mean(-2)"]),
        ("energy", ["(d / (r + 0.5).unsqueeze(-1)).mean(-2)", "(r + 0.5).rsqrt().mean(-1)"]),
        ("density", ["(-r / 2).exp().mean(-1)"]),
        ("chamfer", ["r.amin(-1)", "r.amin(-2)"]),
        ("mean_shift", ["((-r).softmax(-1).unsqueeze(-1) * d).sum(-2)"]),
        ("distances", ["(r + 0.01).sqrt()"]),
    )
    draft.steps.append(name)
    others = "x"
    if draft.chance(0.5) or name == "chamfer":
        others = draft.argument("y", (*cloud[:-1], draft.pick(cloud[-1], 100, 512), width))
    draft.write(f"d = x.unsqueeze(-2) - {others}.unsqueeze(-3)", "r = d.square().sum(-1)")


def gather(draft: Draft) -> None:
    width, rows = draft.pick(3, 16, 33, *WIDTHS[:11]), draft.pick(50, 1000, 4099)
    name = draft.pick("embedding", "bag", "rows", "columns", "position_bias", "messages")
    draft.steps.append(name)
    # Gradients of gathers are scatters, and short rows waste most of each sector.
    draft.one_pass = not draft.backward and name in ("embedding", "columns", "position_bias")
    match name:
        case "embedding" | "bag":
            ids = draft.argument("ids", (BATCH, draft.pick(4, 20, 77, 128)), "indices", rows)
            draft.write(f"x = F.embedding({ids}, {draft.argument('table', (rows, width))})")
            if name == "bag":
                draft.write("x = x.mean(1)")
        case "rows":
            draft.argument("x", (BATCH, width))
            draft.write(f"x = x[{draft.argument('order', (BATCH,), 'distinct indices', BATCH)}]")
        case "columns":
            draft.argument("x", (BATCH, width))
            draft.write(f"x = x[:, {draft.argument('order', (width,), 'distinct indices', width)}]")
        case "position_bias":
            heads, side = draft.pick(3, 4, 12), draft.pick(7, 8, 12)
            draft.argument("x", (BATCH, heads, side**2, side**2))
            draft.argument("table", ((2 * side - 1) ** 2, heads))
            draft.argument("offsets", (side**2, side**2), "indices", (2 * side - 1) ** 2)
            draft.write("x = x + table[offsets].permute(2, 0, 1)")
        case _:
            draft.argument("x", (BATCH, width))
            edges = (BATCH * draft.pick(2, 8),)
            source, target = (draft.argument(stem, edges, "indices", BATCH) for stem in ("source", "target"))
            draft.write(f"sent = x[{source}]", f"x = torch.zeros_like(x).index_add(0, {target}, sent)")
    take(draft, *POINTWISE, steps.layer_norm, steps.norm)


def update(draft: Draft) -> None:
    """Small changes in place to a large tensor."""
    width, count = draft.pick(*WIDTHS[:11]), draft.pick(1, 8, 100, 256)
    name = draft.pick("rows", "index_add", "diagonal", "slice", "borders", "cache")
    draft.steps.append(name)
    draft.backward, draft.one_pass, draft.results = False, False, []
    match name:
        case "rows" | "index_add":
            draft.argument("x", (BATCH, width))
            draft.argument("rows", (count,), "distinct indices", BATCH)
            draft.argument("y", (count, width))
            draft.write("x[rows] = x[rows] * 0.9 + y" if name == "rows" else "x.index_add_(0, rows, y.tanh())")
            draft.updated = (count, width)
        case "diagonal":
            draft.argument("x", (BATCH, BATCH))
            draft.write(f"x.diagonal().mul_(0.5).add_({draft.argument('y', (BATCH,))})")
            draft.updated = (BATCH,)
        case "slice":
            draft.argument("x", (BATCH, width))
            part, draft.updated = draft.pick((f"x[:{count}]", (count, width)), ("x[:, 2:6]", (BATCH, 4)))
            draft.write(f"{part} = {part} * 0.5 + {draft.argument('y', draft.updated)}")
        case "borders":
            draft.argument("x", (BATCH, width))
            draft.write("x[0] = x[1]", "x[-1] = x[-2]", "x[:, 0] = 0", "x[:, -1] *= 0.5")
            draft.updated = (BATCH, 2)
        case _:
            draft.argument("x", (BATCH, 8, 512, 64))
            draft.argument("position", (1,), "indices", 512)
            draft.updated = (BATCH, 8, 1, 64)
            draft.write(f"x.index_copy_(2, position, {draft.argument('y', draft.updated)} * 0.125)")


FAMILIES = {image: 32, volume: 6, signal: 9, tokens: 16, matrix: 10, statistics: 8, pairs: 6, gather: 8, update: 5}
"""How many programs in a hundred each has."""


def generate(seed: int, device: str) -> Program:
    """The device decides only the size of the batch, and makes most of the CPU's programs float32."""
    rng = random.Random(seed)
    (family,) = rng.choices(list(FAMILIES), list(FAMILIES.values()))
    dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.bfloat16, torch.float16])
    # Eager's CPU kernels for volumes lack 16-bit floats.
    if (rng.random() < 0.6 or family is volume) and device == "cpu":
        dtype = torch.float32
    draft = Draft(rng, dtype, backward=rng.random() < 0.35)
    draft.steps.append(family.__name__)
    family(draft)
    return draft.finish(device)
