"""Saved programs that keep state between calls, and that draw random numbers."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.export import Dim
from torch.profiler import ProfilerActivity, profile

import primfuse


class Memory(torch.nn.Module):
    """Updates buffers in place, by assignment and by exchange, and returns an old value and a new one."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(64, 8))
        self.register_buffer("count", torch.tensor(3))
        self.register_buffer("front", torch.arange(8.0))
        self.register_buffer("back", -torch.arange(8.0), persistent=False)

    def forward(self, x):
        before = self.count.clone()
        self.rows.index_copy_(0, self.count + torch.arange(x.shape[0], device=x.device), x)
        self.count += x.shape[0]
        self.front, self.back = self.back + x.sum(0), self.front * 1
        return self.rows.sum(0) + self.front - self.back, before, self.count


def rows(count, device):
    return torch.randint(9, (count, 8), device=device).float()


@pytest.fixture
def memory(saved, device):
    module = Memory().to(device)
    return saved(module, (rows(4, device),), ({0: Dim("n", max=8)},)), module


def advance(program, module, x):
    primfuse.reset_stats()
    torch.testing.assert_close(program(x), module(x), rtol=0, atol=0)
    assert primfuse.stats().kernels_launched


def test_calls_advance_the_state_and_exporting_does_not(memory, device):
    program, module = memory
    torch.testing.assert_close(dict(module.named_buffers()), dict(Memory().to(device).named_buffers()))
    for count in (4, 1, 8, 2):
        advance(program, module, rows(count, device))
    program.reset()
    advance(program, Memory().to(device), rows(3, device))
    assert "state rows: f32[64, 8]\n" in str(program)


def test_forks_go_their_own_ways(memory, device):
    program, module = memory
    early = program.fork()
    advance(program, module, rows(5, device))
    other, twin = program.fork(), copy.deepcopy(module)
    for pair in [(program, module), (other, twin)] * 2:
        advance(*pair, rows(3, device))
    other.reset()
    for fresh in (early, other):
        advance(fresh, Memory().to(device), rows(2, device))
    advance(program, module, rows(1, device))


def test_threads_take_turns(saved, device):
    class Total(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(1 << 18, device=device))

        def forward(self, x):
            return self.total.add_(x).mean()

    def call(_):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            return program(torch.ones(1, device=device)).item()

    program = saved(Total(), (torch.ones(1, device=device),))
    with ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(call, range(40))) == list(range(1, 41))


def test_batch_norm_in_training_keeps_its_statistics(saved, device):
    module = torch.nn.BatchNorm1d(4).to(device)
    program = saved(module, (torch.randn(6, 4, device=device),))
    x = torch.randn(6, 4, device=device)
    torch.testing.assert_close(program(x), module(x))
    assert "state running_mean: f32[4]" in str(program)


@pytest.mark.cuda
def test_state_stays_on_one_device(saved):
    program = saved(Memory(), (rows(4, "cpu"),), target=["cpu", "sm_80"])
    program(rows(4, "cpu"))
    with pytest.raises(primfuse.Error, match="state is on cpu, not cuda:0"):
        program(rows(4, "cuda"))


def test_zeros_and_tied_weights_take_no_room(saved, tmp_path):
    class Tied(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = torch.nn.Embedding(4096, 64), torch.nn.Linear(64, 4096, bias=False)
            self.head.weight = self.table.weight
            self.register_buffer("seen", torch.zeros(1 << 20))

        def forward(self, ids):
            self.seen[ids] += 1
            return self.head(self.table(ids)), self.seen[:8]

    module, ids = Tied(), torch.tensor([1, 5])
    torch.testing.assert_close(saved(module, (ids,))(ids), module(ids), rtol=1e-5, atol=1e-4)
    assert (tmp_path / "model.pfx").stat().st_size < 1.1 * module.table.weight.nbytes


def test_a_static_cache_of_transformers(saved, device):
    hf = pytest.importorskip("transformers")
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=2, vocab_size=99, **sizes)).to(device).eval()
    model.generation_config.update(use_cache=True, cache_implementation="static")
    module = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=48, device=device)
    ids, at, length = torch.randint(99, (1, 30), device=device), torch.arange(30, device=device), Dim("n", max=24)
    examples, dims = {"input_ids": ids[:, :4], "cache_position": at[:4]}, {"input_ids": {1: length}}
    program = saved(module, (), dims | {"cache_position": {0: length}}, kwargs=examples)
    with torch.no_grad():
        expected = model(ids, use_cache=False).logits
    for part in (slice(0, 21), slice(21, 22), slice(22, 23), slice(23, 30)):
        got = program(input_ids=ids[:, part], cache_position=at[part])
        torch.testing.assert_close(got, expected[:, part], rtol=0, atol=1e-5)


def test_random_numbers_follow_the_seed(saved, device):
    def sample(weights):
        return torch.multinomial(weights.expand(4000, -1), 1), torch.rand(50, device=device)

    weights = torch.tensor([0.1, 0.0, 0.6, 0.3], device=device)
    program = saved(sample, (weights,))
    drawn, noise = program(weights, seed=5)
    torch.testing.assert_close(drawn.flatten().bincount() / 4000, weights, rtol=0, atol=0.04)
    torch.testing.assert_close(program(weights, seed=5), (drawn, noise), rtol=0, atol=0)
    assert not torch.equal(program(weights, seed=6)[1], noise)
    unseeded = [(torch.manual_seed(1), program(weights)[1], program(weights)[1])[1:] for _ in range(2)]
    assert torch.equal(unseeded[0][0], unseeded[1][0]) and not torch.equal(*unseeded[0])
    with pytest.raises(primfuse.Error, match=r"the seed must be an integer .* not 0\.5"):
        program(weights, seed=0.5)


class Chain(torch.nn.Module):
    """Many launches, and no library call."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(64))

    def forward(self, x):
        for _ in range(12):
            x = (x + x.roll(3, 1) + x.amax(0) + self.total) % 17
        self.total += x.amin(0)
        return x


@pytest.mark.cuda
def test_calls_that_repeat_see_new_inputs_and_their_own_state(saved):
    module, inputs = Chain().cuda(), [torch.randint(9, (count, 64), device="cuda").float() for count in (40, 40, 33)]
    program = saved(module, (inputs[0],), ({0: Dim("n", min=32, max=64)},))
    pairs = [(program, module), (program.fork(), copy.deepcopy(module))]
    for step in range(90):
        advance(*pairs[step % 2], inputs[step % 3].add_(1))


@pytest.mark.cuda
def test_a_replay_launches_no_kernel_of_its_own(saved):
    x = torch.zeros(40, 64, device="cuda")
    program = saved(Chain().cuda(), (x,))

    def launches():
        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as trace:
            program(x)
            torch.cuda.synchronize()
        return sum("LaunchKernel" in event.name for event in trace.events())

    counts = [launches() for _ in range(8)]
    assert counts[0] >= 12 and counts[-1] == 0, counts
