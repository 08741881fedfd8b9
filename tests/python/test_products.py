"""Products of few rows, and attention of few queries, in generated code."""

import pytest
import torch
import torch.nn.functional as F

import primfuse
from harness import PLACES, Place, assert_same, check, relocate

BF16 = torch.bfloat16


def randn(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def integers(*shape, dtype=torch.int8):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, dtype=dtype)


def nibbles(packed):
    return torch.stack((packed & 15, packed >> 4), -1).flatten(1)


@pytest.mark.parametrize("layout", ["by_output", "by_input"])
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dtype"),
    [
        (1, 256, 48, BF16),
        (3, 77, 37, BF16),
        (8, 1096, 130, torch.float16),
        (16, 2304, 16, BF16),
        (2, 9000, 24, BF16),
        (1, 1, 9, BF16),
        (1, 130, 67, torch.float32),
        (7, 600, 35, torch.float32),
        (15, 33, 70, torch.float32),
        (3, 5, 40, torch.float64),
    ],
    ids=str,
)
def test_few_rows(place, layout, rows, depth, columns, dtype):
    weight = randn(columns, depth, dtype=dtype) if layout == "by_output" else randn(depth, columns, dtype=dtype).t()
    args = randn(rows, depth, dtype=dtype), weight, randn(columns, dtype=dtype)
    check(place, F.linear, *args)


def test_few_columns_and_batches(place):
    check(place, lambda w, x: w @ x, randn(70, 96), randn(96, 3), launches=1)
    check(place, torch.bmm, randn(3, 2, 64), randn(3, 64, 40), launches=1)
    scaled = lambda c, a, b: torch.baddbmm(c, a, b, beta=0.5, alpha=2)  # noqa: E731
    check(place, scaled, randn(3, 1, 40), randn(3, 2, 64), randn(3, 64, 40), launches=1)


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize("depth", [1, 3, 9])
def test_a_sum_of_few_terms_joins_what_follows_at_any_size(place, depth, dtype):
    args = randn(70, depth, dtype=dtype), randn(130, depth, dtype=dtype), randn(130, dtype=dtype)
    check(place, lambda *args: F.linear(*args).relu(), *args, launches=range(1, 3))


@pytest.mark.parametrize("place", PLACES[1:], ids=lambda place: place.name)
def test_a_gpu_adds_a_low_rank_update_without_storing_it(place):
    args = randn(130, 16), randn(16, 200), randn(130, 200)
    check(place, lambda down, up, x: x + down @ up * 2, *args, launches=1)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1100, 32, 16), (70000, 12, 12), (1030, 200, 5), (9000, 24, 8)])
def test_many_rows_by_a_small_matrix(place, rows, depth, columns):
    def fn(x, weight, skipped):
        return (x @ weight + skipped).relu()

    check(place, fn, randn(rows, depth), randn(depth, columns), randn(rows, columns), launches=range(1, 3))


def test_very_many_short_sums_without_tensor_cores_go_to_the_library():
    def reasons(columns):
        return str(primfuse.explain(torch.mm, torch.randn(8000, 24), torch.randn(24, columns)))

    assert "the library's product is the faster" in reasons(16)
    assert "the library's product is the faster" not in reasons(8)


def test_an_addend_that_is_not_wanted_hides_its_nan(place):
    addend = torch.full((24,), torch.nan)
    check(place, lambda c, a, b: torch.addmm(c, a, b, beta=0), addend, torch.randn(2, 40), torch.randn(40, 24))


def test_an_infinite_weight_does_not_leak_past_the_end_of_a_row(place):
    check(place, lambda x, w: F.linear(x, 1 / w), randn(2, 72), randn(24, 72).abs() + 1, launches=1)


WEIGHTS = {
    "int8": (lambda w, scale: w.to(scale.dtype) * scale, lambda: (integers(40, 256), randn(40, 1))),
    "int4_groups": (
        lambda w, scale: ((nibbles(w).view(40, -1, 64).to(scale.dtype) - 8) * scale).flatten(1),
        lambda: (integers(40, 128, dtype=torch.uint8), randn(40, 4, 1)),
    ),
    "zero_points": (
        lambda w, zero, scale: ((w.view(40, -1, 32).to(scale.dtype) - zero) * scale).flatten(1),
        lambda: (integers(40, 256, dtype=torch.uint8), randn(40, 8, 1), randn(40, 8, 1)),
    ),
    "table": (lambda w, table: table[nibbles(w).long()], lambda: (integers(40, 128, dtype=torch.uint8), randn(16))),
}


@pytest.mark.parametrize("rows", [1, 12])
@pytest.mark.parametrize("name", WEIGHTS)
def test_weights_are_made_in_registers(place, name, rows):
    make, stored = WEIGHTS[name]
    check(place, lambda x, *stored: F.linear(x, make(*stored)), randn(rows, 256), *stored(), launches=1)


def test_packed_int8_and_integer_products(place):
    packed = lambda x, w, scale: torch._weight_int8pack_mm(x, w, scale)  # noqa: E731
    args = relocate((randn(2, 64), integers(32, 64), randn(32)), place.device)
    wide = F.linear(args[0].double(), args[1].double()) * args[2].double()
    assert_same(place.compile(packed)(*args), wide.to(BF16), wide)
    # Beside CPU tensors, the rows are widened first.
    assert primfuse.stats().kernels_launched == (1 if place.device == "cuda" else 2)
    assert not primfuse.stats().fallback_ops
    check(place, lambda a, b: torch._int_mm(a, b), integers(24, 64), integers(64, 8), launches=1, exact=True)


def gated(x, norm, gate, up):
    h = F.rms_norm(x, norm.shape, norm)
    return F.silu(F.linear(h, gate)) * F.linear(h, up)


@pytest.mark.parametrize(("rows", "depth"), [(1, 256), (5, 200), (2, 4101)])
def test_a_norm_and_a_gate_join_the_products(place, rows, depth):
    args = randn(rows, depth), randn(depth), randn(40, depth), randn(40, depth)
    check(place, gated, *args, launches=2 if place.name == "cpu" else 1)


def test_products_of_one_input_share_a_launch(place):
    def project(x, *weights):
        return [F.linear(x, weight) for weight in weights]

    check(place, project, randn(4, 128), randn(64, 128), randn(16, 128), randn(16, 128), launches=1)


def test_the_number_of_rows_may_change(place):
    compiled = place.compile(gated, dynamic=True)
    weights = randn(128), randn(48, 128), randn(48, 128)
    for rows in (2, 7, 5):
        check(place, gated, randn(rows, 128), *weights, compiled=compiled)
    check(place, gated, randn(40, 128), *weights, compiled=compiled, left=["aten.mm"])


def test_gradients_of_few_rows(place):
    x, weight = randn(4, 64).requires_grad_(), randn(48, 64)
    check(place, lambda x, weight: F.linear(x, weight).tanh(), x, weight)


def test_explain_says_why_the_library_has_a_product():
    report = primfuse.explain(lambda x, weight: x @ weight, torch.randn(64, 32), torch.randn(32, 48))
    assert "with more than 16 rows and columns, the library's product is the faster" in str(report)


def attend(query, keys, values, mask):
    return F.scaled_dot_product_attention(query, keys, values, mask, enable_gqa=True)


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize(("queries", "length", "width"), [(1, 128, 64), (3, 77, 40), (1, 9000, 16)])
def test_few_queries(place, dtype, queries, length, width):
    seen = torch.tensor([length // 2, length - queries]).view(2, 1, 1, 1) + torch.arange(queries).view(-1, 1)
    cache = [randn(2, 2, length, width, dtype=dtype) for _ in range(2)]
    check(place, attend, randn(2, 4, queries, width, dtype=dtype), *cache, torch.arange(length) <= seen)


def test_masks_of_every_kind(place):
    query, keys, values = randn(1, 4, 2, 32), randn(1, 2, 48, 32), randn(1, 2, 48, 32)
    by_head = torch.rand(1, 4, 2, 48) < 0.3
    for mask in (None, by_head, randn(2, 48).masked_fill(by_head[0, 0], -torch.inf)):
        check(place, attend, query, keys, values, mask)


def test_hidden_keys_and_values_are_not_read(place):
    query, keys, values = relocate((randn(1, 4, 1, 64), randn(1, 2, 128, 64), randn(1, 2, 128, 64)), place.device)
    mask = (torch.arange(128, device=place.device) < 50).view(1, -1)
    compiled = place.compile(attend)
    clean = compiled(query, keys, values, mask)
    keys[:, :, 50:] = values[:, :, 50:] = torch.nan
    assert torch.equal(compiled(query, keys, values, mask), clean)


def test_a_cpu_skips_the_products_of_hidden_keys():
    args = randn(1, 6, 1, 64), randn(1, 2, 700, 64), randn(1, 2, 700, 64), (torch.arange(700) % 97 < 11).view(1, -1)
    with torch.no_grad():
        check(Place("cpu", "cpu"), attend, *args)
        assert primfuse.explain(attend, *args).ir("kernel").count("kernel.if(") >= 2


def test_a_nan_still_meets_the_zeros_of_a_masked_factor(place):
    x, weights, shown = randn(2, 64), randn(64, 48), torch.arange(64).view(-1, 1) < 20
    x[0, 50] = torch.nan
    check(place, lambda x, weights, shown: x @ torch.where(shown, weights, 0), x, weights, shown)


def test_a_cache_is_updated_in_place(place):
    def step(query, new, keys, values, position):
        keys.index_copy_(2, position, new)
        values.index_copy_(2, position, -new)
        return attend(query, keys, values, torch.arange(64, device=query.device) <= position.view(1, 1))

    args = randn(1, 4, 1, 32), randn(1, 2, 1, 32), randn(1, 2, 64, 32), randn(1, 2, 64, 32), torch.tensor([20])
    check(place, step, *args, launches=range(3, 6) if place.name == "cpu" else 3)


def test_layers_may_share_one_cache(place):
    def step(x, weights, cache, position):
        mask = torch.arange(64, device=x.device) <= position.view(1, 1)
        for layer in range(3):
            query, key, value = F.linear(x, weights[layer]).view(3, 1, 2, 1, 32)
            cache[layer, 0].index_copy_(2, position, key)
            cache[layer, 1].index_copy_(2, position, value)
            x = attend(query, *cache[layer], mask).view(1, 64)
        return x

    args = randn(1, 64), randn(3, 192, 64) / 8, randn(3, 2, 1, 2, 64, 32), torch.tensor([20])
    check(place, step, *args)
    options = {"simulate": place.name == "simulator"}
    fused = primfuse.explain(step, *relocate(args, place.device), options=options).ir("fused")
    assert "copy" not in fused.replace("index_copy", "")


def test_a_rotary_embedding_and_a_cache_join_the_product(place):
    def step(x, weight, cos, sin, cache, position):
        low, high = F.linear(x, weight).view(1, 2, 1, 64).chunk(2, -1)
        cache.index_copy_(2, position, torch.cat((low * cos - high * sin, high * cos + low * sin), -1))

    args = randn(1, 128), randn(128, 128), randn(32), randn(32), randn(1, 2, 16, 64), torch.tensor([5])
    check(place, step, *args, launches=1)


def test_the_halves_of_one_product_gate_each_other(place):
    check(place, lambda x, weight: F.glu(F.linear(x, weight)), randn(3, 64), randn(96, 64), launches=1)


def test_attention_under_autocast(device):
    def step(query, keys, values, bias):
        with torch.autocast(device, BF16):
            return attend(query, keys, values, bias)

    args = [torch.randn(shape, device=device) for shape in [(1, 4, 2, 32), (1, 2, 40, 32), (1, 2, 40, 32), (2, 40)]]
    wide = attend(*(x.bfloat16().double() for x in args))
    assert_same(torch.compile(step, backend="primfuse")(*args), step(*args), wide)
    assert not primfuse.stats().fallback_ops


def test_a_gpu_narrows_the_weights_of_several_layers_at_once(place):
    def layers(x, weights):
        for weight in weights:
            x = x @ weight.to(x.dtype)
        return x

    args = torch.randn(40, 40).bfloat16(), [torch.randn(40, 40) / 6 for _ in range(4)]
    check(place, layers, *args, launches=4 if place.name == "cpu" else 1, left=["aten.mm"])
