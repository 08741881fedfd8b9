"""Ctrl-C during a compilation or a call, and a fork during another thread's compilation."""

import contextlib
import itertools
import os
import signal
import threading

import pytest
import torch

import primfuse
from harness import run_script

pytestmark = pytest.mark.filterwarnings("error::primfuse.FallbackWarning")

KERNELS = 16 * (os.cpu_count() or 1)
OFFSETS = itertools.count(1)


@pytest.fixture(autouse=True)
def _failures_fall_back(monkeypatch):
    monkeypatch.delenv("PRIMFUSE_STRICT")


@contextlib.contextmanager
def interrupted_when(condition):
    """Expects its body to be stopped by a Ctrl-C that comes as soon as `condition()` holds."""
    over = threading.Event()

    def press():
        while not condition():
            if over.wait(0.001):
                return
        os.kill(os.getpid(), signal.SIGINT)

    # A shell starts its background jobs with the signal ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    presser = threading.Thread(target=press)
    presser.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        over.set()
        presser.join()
        signal.signal(signal.SIGINT, handler)


@contextlib.contextmanager
def interrupted_after_some_work():
    """The signal comes from the system, as a Ctrl-C does: a call on one core lets no other Python thread run."""
    handler = signal.signal(signal.SIGPROF, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_PROF, 0.05)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)


def kernels_compiled():
    return primfuse.stats().kernels_compiled


class ManyKernels(torch.nn.Module):
    """No two of its kernels are alike, nor like those of another instance."""

    def __init__(self):
        super().__init__()
        self.offset = next(OFFSETS)

    def forward(self, x):
        for step in range(KERNELS):
            x = (x.sin() + (self.offset + step / KERNELS)).cos().softmax(step % 2) @ x.new_ones(37, 37).tril()
        return x


class Products(torch.nn.Module):
    def forward(self, x):
        for _ in range(100):
            x = (x @ x).tanh()
        return x


@pytest.mark.parametrize("action", ["compile", "export"])
def test_code_generation_stops(action, tmp_path):
    module, x, path = ManyKernels(), torch.randn(37, 37), tmp_path / "model.pfx"
    compiled = torch.compile(module, backend="primfuse")

    def exported(x):
        primfuse.export(module, (x,), path)
        return primfuse.load(path)(x)

    call = compiled if action == "compile" else exported
    with interrupted_when(kernels_compiled):
        call(x)
    assert kernels_compiled() < KERNELS
    assert not path.exists()
    torch.testing.assert_close(call(x), module(x))
    assert primfuse.stats().kernels_launched >= KERNELS


def test_passes_stop(tmp_path, monkeypatch):
    ops = 50_000
    lines = "".join(f"  %{at + 1} : Tensor = aten::{['neg', 'floor'][at % 2]}(%{at})\n" for at in range(ops))
    text = f"graph(%0 : Float(3)):\n{lines}  return (%{ops})"
    monkeypatch.setenv("PRIMFUSE_DUMP", str(tmp_path))
    with interrupted_when(lambda: any(tmp_path.glob("*/*-aten.mlir"))):
        primfuse.Kernel(text)
    assert not any(tmp_path.glob("*/*-scheduled.mlir"))


def test_a_lowering_is_not_blamed():
    pending = [KeyboardInterrupt]

    def double(x):
        if pending:
            raise pending.pop()
        return x * 2

    def build():
        text = "graph(%x : Float(3)):\n  %y : Float(3) = mine::double(%x)\n  return (%y)"
        return primfuse.Kernel(text, lowerings={"mine::double": double})

    with pytest.raises(KeyboardInterrupt):
        build()
    assert build().run([torch.ones(3)]).tolist() == [2, 2, 2]


@pytest.mark.parametrize("kind", ["compiled", "saved"])
def test_a_call_stops_between_steps(kind, tmp_path):
    x = torch.randn(512, 512)
    if kind == "saved":
        primfuse.export(Products(), (x,), tmp_path / "model.pfx")
    call = primfuse.load(tmp_path / "model.pfx") if kind == "saved" else torch.compile(Products(), backend="primfuse")
    first = call(x)
    primfuse.reset_stats()
    with interrupted_after_some_work():
        call(x)
    assert primfuse.stats().kernels_launched == 0, "launches are counted when a call ends"
    assert torch.equal(call(x), first)
    assert primfuse.stats().kernels_launched == 100


FORK = """
import os, signal, threading, torch, primfuse

def in_child(check):
    if (child := os.fork()) == 0:
        signal.alarm(120)
        os._exit(0 if check() else 1)
    return child

def statuses(children):
    return [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
"""

DURING_TRACING = """
parent, entered, forking, backend = os.getpid(), threading.Event(), threading.Event(), primfuse.backend
os.register_at_fork(before=forking.set)

def waiting_backend(module, examples):
    if os.getpid() == parent:
        entered.set()
        forking.wait()
    return backend(module, examples)

compiled, x = torch.compile(lambda x: x + 1, backend=waiting_backend), torch.ones(3)
torch.compile(torch.neg, backend="eager")(x + 1)  # PyTorch needs its first trace on a thread that stays.
thread = threading.Thread(target=compiled, args=(x,))
thread.start()
entered.wait()
child = in_child(lambda: compiled(x).tolist() == [2, 2, 2])
thread.join()
print(statuses([child]))
"""

DURING_PASSES = """
parent, entered, forked = os.getpid(), threading.Event(), threading.Event()

def double(x):
    if os.getpid() == parent and threading.current_thread() is not threading.main_thread():
        entered.set()
        forked.wait()
    return x * 2

text = "graph(%x : Float(3, 4)):\\n  %y : Float(3, 4) = mine::double(%x)\\n  return (%y)"
kernel, x = primfuse.Kernel(text, lowerings={"mine::double": double}), torch.randn(4, 3).t()
thread = threading.Thread(target=kernel.run, args=([x],))
thread.start()
entered.wait()
child = in_child(lambda: torch.equal(kernel.run([x]), x * 2))
forked.set()
thread.join()
print(statuses([child]))
"""

DURING_CODE_GENERATION = """
def steps(x):
    for step in range(16):
        x = (x.sin() + step).cos().softmax(step % 2)
    return x

compiled, x, children = torch.compile(steps, backend="primfuse"), torch.randn(37, 37), []
expected = steps(x)
torch.compile(torch.neg, backend="eager")(x)  # PyTorch needs its first trace on a thread that stays.
thread = threading.Thread(target=compiled, args=(x,))
thread.start()
for count in 1, 4, 8:
    while primfuse.stats().kernels_compiled < count and thread.is_alive():
        thread.join(0.001)
    children.append(in_child(lambda: torch.allclose(compiled(x), expected) and primfuse.stats().kernels_launched))
thread.join()
print(statuses(children))
"""


@pytest.mark.parametrize(
    ("script", "children"),
    [(DURING_TRACING, 1), (DURING_PASSES, 1), (DURING_CODE_GENERATION, 3)],
    ids=["tracing", "passes", "code_generation"],
)
def test_a_child_finishes_what_another_thread_was_compiling(script, children, tmp_path):
    printed = run_script(FORK + script, PRIMFUSE_CACHE_DIR=str(tmp_path), PRIMFUSE_STRICT="1", OMP_NUM_THREADS="1")
    assert printed.strip() == str([0] * children)
