import pytest
import torch

import primfuse
from exporting import Function
from harness import PLACES


@pytest.fixture(autouse=True, scope="session")
def _private_caches(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRIMFUSE_STRICT", "1")
        patch.setenv("PRIMFUSE_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("traces")))
        yield


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.compiler.reset()
    torch.manual_seed(0)
    primfuse.reset_stats()


@pytest.fixture(params=PLACES, ids=lambda place: place.name)
def place(request):
    """Each way to run generated code: native on the CPU, the GPU's schedules in the simulator, and a real GPU."""
    return request.param


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Each real device, for what is too large for the simulator or has no option to reach it."""
    return request.param


@pytest.fixture
def saved(tmp_path):
    def export_and_load(module, args, dynamic_shapes=None, **options):
        if not isinstance(module, torch.nn.Module):
            module, dynamic_shapes = Function(module), dynamic_shapes and (dynamic_shapes,)
        primfuse.export(module, args, tmp_path / "model.pfx", dynamic_shapes, **options)
        return primfuse.load(tmp_path / "model.pfx")

    return export_and_load


def pytest_runtest_setup(item):
    chosen = getattr(item, "callspec", None) and item.callspec.params
    named = [getattr(value, "device", value) for name, value in (chosen or {}).items() if name in ("place", "device")]
    if ("cuda" in named or item.get_closest_marker("cuda")) and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
