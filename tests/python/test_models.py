"""Unmodified models from transformers, with small random weights."""

import copy

import pytest
import torch
import transformers

import primfuse
from harness import run_script

LIBRARY_OPS = ("mm", "convolution", "attention")
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}


def assert_only_library_ops_are_left():
    assert primfuse.stats().kernels_launched > 0
    assert [name for name in primfuse.stats().fallback_ops if not any(op in name for op in LIBRARY_OPS)] == []


def gpt2():
    dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    config = transformers.GPT2Config(vocab_size=101, n_embd=32, n_layer=2, n_head=2, initializer_range=0.3, **dropout)
    return transformers.GPT2LMHeadModel(config)


MODELS = {
    "bert": lambda: (transformers.BertModel(transformers.BertConfig(**SMALL)), torch.randint(100, (2, 9))),
    "vit": lambda: (transformers.ViTModel(transformers.ViTConfig(image_size=32, **SMALL)), torch.randn(2, 3, 32, 32)),
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_inference(device, name):
    model, x = (part.to(device) for part in MODELS[name]())
    got = torch.compile(model.eval(), backend="primfuse")(x).last_hidden_state
    torch.testing.assert_close(got, model(x).last_hidden_state)
    assert_only_library_ops_are_left()


def test_training_tracks_eager(device):
    eager, tokens = gpt2().to(device), torch.randint(101, (2, 11), device=device)
    losses = []
    for model in (torch.compile(copy.deepcopy(eager), backend="primfuse"), eager):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
        for _ in range(10):
            optimizer.zero_grad()
            losses.append(model(tokens, labels=tokens, use_cache=False).loss)
            losses[-1].backward()
            optimizer.step()
    torch.testing.assert_close(losses[:10], losses[10:], rtol=1e-4, atol=0)
    assert_only_library_ops_are_left()


def test_generation_with_a_growing_cache(device):
    model, prompt = gpt2().to(device).eval(), torch.randint(101, (1, 5), device=device)
    settings = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "pad_token_id": 0}
    expected = model.generate(prompt, max_new_tokens=24, **settings)
    model.forward = torch.compile(model.forward, backend="primfuse", dynamic=True)
    model.generate(prompt, max_new_tokens=3, **settings)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(model.generate(prompt, max_new_tokens=24, **settings), expected)
    assert_only_library_ops_are_left()


DISTRIBUTED = """
import copy, os, torch, torch.distributed as dist, primfuse
from torch.distributed import _functional_collectives as collectives
from torch.distributed.fsdp import fully_shard

class Block(torch.nn.Linear):
    def forward(self, x):
        return torch.nn.functional.gelu(super().forward(x))

def work(rank):
    dist.init_process_group("gloo", init_method="file://" + os.environ["RENDEZVOUS"], rank=rank, world_size=2)
    torch.manual_seed(0)
    eager = torch.nn.Sequential(*(Block(600, 600) for _ in range(3)))
    parallel = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(eager), bucket_cap_mb=1)
    compiled, batches = torch.compile(parallel, backend="primfuse"), torch.randn(2, 5, 600)
    for _ in range(2):
        compiled(batches[rank]).mean().backward()
        eager(batches).mean().backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (parallel, eager)))

    sharded, mesh = copy.deepcopy(eager), dist.device_mesh.init_device_mesh("cpu", (2,))
    sharded.zero_grad(), eager.zero_grad(), primfuse.reset_stats()
    for part in (*sharded, sharded):
        fully_shard(part, mesh=mesh)
    torch.compile(sharded, backend="primfuse")(batches[rank]).mean().backward()
    eager(batches).mean().backward()
    whole = [p.grad.full_tensor() for p in sharded.parameters()]
    torch.testing.assert_close(whole, [p.grad for p in eager.parameters()])
    assert primfuse.stats().kernels_launched > 0

    def exchange(x):
        total = collectives.all_reduce(x.sin(), "sum", dist.group.WORLD)
        return collectives.all_gather_tensor(total * x, 0, dist.group.WORLD) + 1

    torch.testing.assert_close(torch.compile(exchange, backend="primfuse")(batches[rank]), exchange(batches[rank]) + 0)
    assert primfuse.stats().kernels_launched > 0
    dist.destroy_process_group()

torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
print("agreed")
"""


def test_two_processes(tmp_path):
    assert run_script(DISTRIBUTED, RENDEZVOUS=str(tmp_path / "store"), GLOO_SOCKET_IFNAME="lo").endswith("agreed\n")
