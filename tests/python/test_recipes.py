"""`replace_inductor`, and the recipes of docs/recipes.md against eager."""

import contextlib
import re
import warnings
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters

import primfuse

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
SETUP, TRAINER, GENERATE, TORCHAO, FLOAT8, DIFFUSERS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
LIBRARY_CALL = re.compile(r"aten\.((add|b|_scaled_)?mm|convolution|_scaled_dot_product_\w+)")

pytestmark = pytest.mark.filterwarnings("error::primfuse.FallbackWarning")


def launches(compile):
    primfuse.reset_stats()
    torch.testing.assert_close(compile(lambda x: x.sin() + 1)(x := torch.randn(5)), x.sin() + 1)
    return primfuse.stats().kernels_launched


@pytest.mark.parametrize("asked", [{}, {"backend": "inductor"}, {"mode": "max-autotune"}, {"dynamic": True}], ids=str)
def test_a_request_for_inductor_gets_primfuse(asked):
    with primfuse.replace_inductor():
        assert launches(lambda fn: torch.compile(fn, **asked)) == 1


def test_other_back_ends_stay():
    with primfuse.replace_inductor():
        assert launches(torch._dynamo.optimize("inductor")) == 1
        assert launches(lambda fn: torch.compile(fn, backend="aot_eager")) == 0


def test_inductor_returns_after_the_outermost_block():
    def is_inductors():
        return torch.compile(torch.sin).get_compiler_config() is not None

    with primfuse.replace_inductor():
        with primfuse.replace_inductor():
            kept = torch.compile(lambda x: x.sin() + 1)
        assert not is_inductors()
    assert is_inductors()
    assert launches(lambda _: kept) == 1


def test_inductors_options_are_ignored_with_one_warning():
    with primfuse.replace_inductor(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        for options in ({"epilogue_fusion": True, "fast_math": True}, {"triton.cudagraphs": True}):
            assert launches(lambda fn, options=options: torch.compile(fn, options=options)) == 1
        assert torch.compile(lambda x: x * 0, options={"fast_math": True})(torch.tensor(torch.inf)) == 0
    [ours] = [own for own in caught if "Inductor" in str(own.message)]
    assert (str(ours.message).endswith("options: epilogue_fusion"), ours.filename) == (True, __file__)


@pytest.fixture
def cook(tmp_path, monkeypatch):
    """Runs a recipe in eager and compiled, and returns its variables from each run."""
    monkeypatch.chdir(tmp_path)
    counters.clear()
    with contextlib.ExitStack() as replacements:
        # A recipe sets this.
        replacements.enter_context(torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=False))
        replace = primfuse.replace_inductor
        monkeypatch.setattr(primfuse, "replace_inductor", lambda: replacements.enter_context(replace()))

        def run(recipe, *packages, also_left=()):
            for package in packages:
                pytest.importorskip(package)
            runs = []
            for stance in ("force_eager", "default"):
                torch.manual_seed(0)
                with torch.compiler.set_stance(stance):
                    exec(compile(SETUP + recipe, "recipes.md", "exec"), names := {})
                runs.append(names)
            assert not counters["graph_break"]
            assert primfuse.stats().kernels_launched
            assert {op for op in primfuse.stats().fallback_ops if not LIBRARY_CALL.fullmatch(op)} == set(also_left)
            return runs

        yield run


def losses(run):
    return torch.tensor([entry["loss"] for entry in run["trainer"].state.log_history if "loss" in entry])


def test_trainer_tracks_eager(cook):
    eager, fused = cook(TRAINER.replace("lora_dropout=0.1", "lora_dropout=0.0"), "accelerate", "peft")
    torch.testing.assert_close(losses(fused), losses(eager))
    torch.testing.assert_close(fused["model"].state_dict(), eager["model"].state_dict(), rtol=1e-3, atol=1e-4)


def test_trainer_with_dropout_leaves_only_its_seed_to_pytorch(cook):
    eager, fused = cook(TRAINER, "accelerate", "peft", also_left=["aten.randint.low"])
    # The masks differ from eager's.
    torch.testing.assert_close(losses(fused), losses(eager), rtol=5e-3, atol=0)


def test_accelerate():
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    model, x = torch.nn.LayerNorm(8), torch.randn(3, 8)
    with primfuse.replace_inductor():
        accelerator = accelerate.Accelerator(dynamo_backend="inductor")
        prepared, x = accelerator.prepare(model), x.to(accelerator.device)
    torch.testing.assert_close(prepared(x), model(x))
    assert primfuse.stats().kernels_launched


def test_generate(cook):
    eager, fused = cook(GENERATE)
    assert torch.equal(fused["tokens"], eager["tokens"])


def test_torchao(cook):
    eager, fused = cook(TORCHAO, "torchao")
    torch.testing.assert_close(fused["logits"], eager["logits"])


def test_float8_training_tracks_eager(cook):
    eager, fused = cook(FLOAT8, "torchao")
    assert "aten._scaled_mm" in primfuse.stats().fallback_ops
    # A last bit before a cast to float8 can move an element by an eighth.
    assert fused["losses"] == pytest.approx(eager["losses"], rel=1e-3)
    assert fused["losses"][-1] < 0.97 * fused["losses"][0]


def test_diffusers(cook):
    eager, fused = cook(DIFFUSERS, "diffusers")
    torch.testing.assert_close(fused["noise"], eager["noise"])
