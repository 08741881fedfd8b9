"""A model's forward graph starts before AOTAutograd's wrapper."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import primfuse
from harness import scenario


def network():
    return nn.Sequential(*(layer for _ in range(5) for layer in (nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh())))


def train(model, forward, steps=4):
    seen = []
    for _ in range(steps):
        loss = forward(torch.randn(40, 8)).square().mean()
        seen += [loss, *torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)]
    return [*seen, *model.buffers()]


@pytest.fixture
def launched_before_autograd(monkeypatch):
    """For each autograd function that is applied, how many kernels have been launched by then."""
    counts = []

    def counting(cls, *args):
        counts.append(primfuse.stats().kernels_launched)
        return super(torch.autograd.Function, cls).apply(*args)

    monkeypatch.setattr(torch.autograd.Function, "apply", classmethod(counting))
    return counts


def test_kernels_launch_first_and_once(place, launched_before_autograd):
    compiled, x, totals = place.compile(network().to(place.device)), torch.randn(40, 8, device=place.device), []
    for _ in range(3):
        primfuse.reset_stats()
        compiled(x)
        totals.append(primfuse.stats().kernels_launched)
    assert totals[0] > 0
    assert totals == [totals[0]] * 3
    assert launched_before_autograd[-3:] == [0, totals[0], totals[0]]


@scenario
def test_buffers_are_updated_once(compile):
    model = network()
    return train(model, compile(model))


@scenario
def test_under_a_checkpoint(compile):
    model = network()
    compiled = compile(model)
    return train(model, lambda x: checkpoint(compiled, x, use_reentrant=False))


@scenario
def test_an_argument_that_the_wrapper_detaches(compile):
    model = network()
    model.scale = nn.Parameter(torch.full((8,), 0.5))
    return train(model, compile(lambda x: model(x) * model.scale.detach()))


def test_pytorch_runs_its_ops_without_autocast_or_gradients():
    seen = []

    @torch.library.custom_op("head_start::watch", mutates_args=())
    def watch(x: torch.Tensor) -> torch.Tensor:
        seen.append((x.requires_grad, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")))
        return x.clone()

    watch.register_fake(torch.empty_like)
    model = network()
    compiled = torch.compile(lambda x: model(watch(x)), backend="primfuse", fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16):
        results = [compiled(torch.ones(40, 8).cumsum(0).cos()) for _ in range(3)]
        assert torch.is_grad_enabled()
        assert torch.is_autocast_enabled("cpu")
    assert seen[-3:] == [(False, False, False)] * 3
    assert results[2].requires_grad
    assert torch.equal(results[0], results[2])


def test_a_failed_call_leaves_nothing_behind():
    model, table = network(), torch.randn(5, 8)
    compiled = torch.compile(lambda rows: model(table[rows]), backend="primfuse", fullgraph=True)
    rows = torch.arange(5)
    first = compiled(rows)
    with pytest.raises(IndexError):
        compiled(rows + 1)
    assert torch.equal(compiled(rows), first)
