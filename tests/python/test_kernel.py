"""`Kernel`: TorchScript graphs and custom lowerings."""

import re
import textwrap

import pytest
import torch
import torch.nn.functional as F
from torch.jit._trace import trace  # PyTorch 2.16 no longer offers it as torch.jit.trace.

import primfuse
from harness import assert_same
from primfuse import prims

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")

TYPED = """
graph(%a : Float(3, 4, strides=[4, 1], requires_grad=0, device=cpu), %b : Float(requires_grad=0, device=cpu)):
  %two : int = prim::Constant[value=2]()
  %c : Float(3, 4, strides=[4, 1]) = aten::add(%a, %b, %two)
  %d : Float(4, 3, strides=[3, 1]) = aten::t(%c)
  return (%d)
"""
BARE = """
graph(%a : Tensor, %b : Tensor):
  %c : Tensor = aten::mul(%a, %b)
  %d : Tensor = aten::relu(%c)
  return (%c, %d)
"""


def check_kernel(kernel, inputs, expected, launches=1, left=()):
    primfuse.reset_stats()
    got = kernel.run(inputs)
    assert (primfuse.stats().kernels_launched, set(primfuse.stats().fallback_ops)) == (launches, set(left))
    torch.testing.assert_close(got, expected, equal_nan=True, check_stride=True)


def traced(fn, *inputs, **settings):
    return primfuse.Kernel(trace(fn, inputs, check_trace=False).graph, **settings)


def test_typed_text():
    kernel, a, b = primfuse.Kernel(TYPED), torch.randn(3, 4), torch.tensor(1.5)
    check_kernel(kernel, [a, b], (a + 2 * b).t())
    assert_same(kernel.fallback([a, b]), (a + 2 * b).t())
    assert primfuse.stats().kernels_launched == 1


def test_other_strides_but_not_other_shapes():
    kernel, b = primfuse.Kernel(TYPED), torch.tensor(1.5)
    for a in (torch.randn(4, 3).t(), torch.randn(13)[1:].view(3, 4), torch.randn(4).expand(3, 4)):
        check_kernel(kernel, [a, b], (a + 2 * b).t())
    with pytest.raises(primfuse.Error, match="input `a` must be tensor<3x4xf32>, but is tensor<2x4xf32>"):
        kernel.run([torch.randn(2, 4), b])
    with pytest.raises(primfuse.Error, match="%b"):
        kernel.run([torch.randn(3, 4)])


def test_bare_inputs_need_examples(device):
    with pytest.raises(primfuse.Error, match="example inputs"):
        primfuse.Kernel(BARE)
    a, b = torch.randn(5, 1, device=device), torch.randn(7, device=device)
    check_kernel(primfuse.Kernel(BARE, [a, b]), [a, b], (a * b, (a * b).relu()))


def test_shapes_propagate_through_an_op_without_a_ref(device):
    text = BARE.replace("aten::mul", "aten::linalg_solve").replace("(%a, %b)\n", "(%a, %b, %left)\n")
    text = text.replace("  %c", "  %left : bool = prim::Constant[value=1]()\n  %c", 1)
    a, b = torch.eye(3, device=device) * 2, torch.randn(3, 2, device=device)
    solved = torch.linalg.solve(a, b)
    got = primfuse.Kernel(text, [a, b]).run([a, b])
    torch.testing.assert_close(got, (solved, solved.relu()))
    assert (primfuse.stats().kernels_launched, primfuse.stats().fallback_ops) == (1, {"aten.linalg_solve": 1})


def test_a_trace_with_composites(device):
    def fn(x, weight):
        return F.linear(x.flatten(1), weight).add_(1).softmax(-1)

    inputs = [torch.randn(30, 3, 4, device=device), torch.randn(25, 12, device=device)]
    kernel = traced(fn, *inputs)
    check_kernel(kernel, inputs, fn(*inputs), left=["aten.mm"])
    assert_same(kernel.fallback(inputs), fn(*inputs))


def test_constants_of_a_graph_keep_every_digit(device):
    table, x = torch.randn(50, dtype=torch.float64, device=device), torch.randn(50, dtype=torch.float64, device=device)
    assert_same(traced(lambda x: x * 0.123456789123 + table, x).run([x]), x * 0.123456789123 + table)


@pytest.mark.parametrize("number", [2.5 - 1.123456789123j, complex(-1e-7, -3e20), 1j])
def test_complex_constants_keep_both_parts(device, number):
    def fn(x):
        return (x * number).add(x, alpha=number).masked_fill(x.real > 0, number) + torch.tensor(number)

    x = torch.randn(50, dtype=torch.complex128, device=device)
    torch.testing.assert_close(traced(fn, x).run([x]), fn(x), rtol=1e-14, atol=0)
    assert traced(lambda x: x / number, x.real.float()).run([x.real.float()]).dtype == torch.complex64


def test_a_text_without_imaginary_parts_is_refused():
    table, x = torch.tensor([1j, 2 + 1j]), torch.ones(2)
    text = str(trace(lambda x: x * table, x).graph)
    with pytest.raises(primfuse.UnsupportedError, match="exact values"):
        primfuse.Kernel(text, [x])
    spelt_out = re.sub(r"value=.*\]\]\(", "value={(0,1), (2,1)}](", text)
    assert torch.equal(primfuse.Kernel(spelt_out, [x]).run([x]), table)


def test_a_module_that_does_not_use_self():
    x = torch.randn(6)
    check_kernel(traced(torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh()), x), [x], x.relu().tanh())


def test_control_flow_is_refused():
    source = "def fn(x):\n  if bool(x.sum() > 0):\n    x = x + 1\n  return x\n"
    with pytest.raises(primfuse.UnsupportedError, match="control flow"):
        primfuse.Kernel(torch.jit.CompilationUnit(source).fn.graph, [torch.ones(2)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])
def test_a_lowering_overrides_a_ref_and_fuses(device, dtype):
    x = torch.tensor([1.0, float("nan"), float("inf")], device=device, dtype=dtype)
    lowerings = {"aten::nan_to_num": lambda x, *rest: prims.where(prims.ne(x, x), 7.0, x)}
    kernel = traced(lambda x: (x * 2).nan_to_num() + 1, x, lowerings=lowerings)
    check_kernel(kernel, [x], x.new_tensor([3.0, 8.0, float("inf")]))


def own_op(lowering, x):
    text = "graph(%x : Tensor):\n  %y : Tensor = mine::op(%x)\n  %z : Tensor = aten::neg(%y)\n  return (%z)\n"
    return primfuse.Kernel(text, [x], lowerings={"mine::op": lowering})


LOWERINGS = {
    "by_index": (
        lambda x: prims.elementwise((4, 3), lambda i, j: x[j, 3 - i] + x[0, (i - 1) % 4]),
        lambda x: x.rot90().contiguous() + x[0].roll(1)[:, None],
    ),
    "reduction": (
        lambda x: x / prims.broadcast(prims.sum(prims.abs(x), [-1]), x.shape, [0]),
        lambda x: x / x.abs().sum(-1, keepdim=True),
    ),
    "movement": (
        lambda x: prims.cat([prims.slice(x, 1, 3, 2, -2), prims.reshape(prims.permute(x, [1, 0]), [3, 4])], 1),
        lambda x: torch.cat([x[:, [3, 1]], x.t().reshape(3, 4)], 1),
    ),
}


@pytest.mark.parametrize("case", LOWERINGS)
def test_a_lowering_of_an_op_of_ones_own(device, case):
    (lowering, meaning), x = LOWERINGS[case], torch.randn(3, 4, device=device)
    check_kernel(own_op(lowering, x), [x], -meaning(x))


@pytest.mark.parametrize(
    ("lowering", "message"),
    [
        (lambda x: x + prims.iota(x.shape, 0), "do not promote"),
        (lambda x: x + prims.full([5], 1.0, x.dtype), "broadcast"),
        (lambda x: x if x > 0 else -x, "cannot branch"),
        (lambda x: 3, "must return tensors"),
        (lambda x: {}["missing"], "KeyError"),
    ],
)
def test_a_faulty_lowering(lowering, message):
    with pytest.raises(primfuse.Error, match=f"graph:2:.*{message}"):
        own_op(lowering, torch.ones(3))


def test_tensors_do_not_outlive_their_lowering():
    kept = []
    own_op(lambda x: kept.append(x) or x, torch.ones(3))
    with pytest.raises(primfuse.Error, match="only while a lowering runs"):
        kept[0] + 1
    with pytest.raises(primfuse.Error, match="another call"):
        own_op(lambda x: x + kept[0], torch.ones(3))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_as_it_is_pasted_or_saved(newline):
    text = "\ufeff" + textwrap.indent(TYPED, "\t    ").rstrip().replace("\n", " # zoë.py:1:0" + newline * 2)
    a, b = torch.randn(3, 4), torch.randn(())
    check_kernel(primfuse.Kernel(text), [a, b], (a + 2 * b).t())
    with pytest.raises(primfuse.Error, match=r"graph:9:\d+: error: %e is not defined"):
        primfuse.Kernel(text.replace("aten::t(%c)", "aten::t(%e)"))
