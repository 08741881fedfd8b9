"""The settings of a compilation."""

import dataclasses
import os
from collections.abc import Callable, Mapping

import torch

from ._errors import Error
from ._torch.products import has_slower_library, has_tuned_library, multiplies_in_tf32
from ._torch.switches import convolves_in_tf32

# Inductor's modes, and whether each uses CUDA graphs. primfuse has nothing to autotune.
_MODES = {
    "default": False,
    "lite": False,
    "reduce-overhead": True,
    "max-autotune": True,
    "max-autotune-no-cudagraphs": False,
}


@dataclasses.dataclass(frozen=True)
class Options:
    """What `torch.compile` accepts in `options`."""

    fast_math: bool = False
    """Allows rewrites that change results, such as reassociation and dropped roundings."""
    cuda_graphs: bool = False
    """Records each graph as a CUDA graph and replays it."""
    eager_random: bool = False
    """Has PyTorch draw all random numbers, so that a seed gives eager's."""
    simulate: bool = False
    """Runs CPU tensors through the GPU's schedules, in the simulator. Slow: for testing without a GPU."""

    @classmethod
    def parse(cls, mode: str | None, options: Mapping[str, object] | None) -> "Options":
        if (mode or "default") not in _MODES:
            raise Error(f"unknown mode {mode!r}; the modes are {', '.join(_MODES)}")
        known = [field.name for field in dataclasses.fields(cls)]
        chosen = {"cuda_graphs": _MODES[mode or "default"]}
        for name, value in (options or {}).items():
            if name not in known:
                raise Error(f"unknown option {name!r}; the options are {', '.join(known)}")
            if not isinstance(value, bool):
                raise Error(f"the option {name!r} must be True or False, not {value!r}")
            chosen[name] = value
        return cls(**chosen)

    def settings(self) -> "Settings":
        return Settings("simulator" if self.simulate else "native", self.fast_math, self.eager_random)


def is_strict() -> bool:
    """Whether a failure of the compiler is an error, where it would otherwise warn and let PyTorch run."""
    return os.environ.get("PRIMFUSE_STRICT", "") not in ("", "0")


@dataclasses.dataclass(frozen=True)
class Settings:
    """How the extension is to compile and run one program."""

    engine: str = "native"
    """Or "simulator", "interpreter" or "pytorch"."""
    fast_math: bool = False
    eager_random: bool = False
    deterministic: bool = dataclasses.field(default_factory=torch.are_deterministic_algorithms_enabled)
    defaults_to_float32: bool = dataclasses.field(default_factory=lambda: torch.get_default_dtype() == torch.float32)
    has_cudnn: bool = dataclasses.field(default_factory=lambda: bool(torch.backends.cudnn.enabled))
    convolves_in_tf32: bool = dataclasses.field(default_factory=convolves_in_tf32)
    rounded_convolutions: tuple[tuple[int, ...], ...] = ()
    """Those of few channels that eager was seen to round to TF32."""
    multiplies_in_tf32: bool = dataclasses.field(default_factory=multiplies_in_tf32)
    strict: bool = dataclasses.field(default_factory=is_strict)
    lowerings: dict[str, Callable[..., object]] = dataclasses.field(default_factory=dict)
    donated_inputs: tuple[int, ...] = ()
    """The positions of the inputs that the program may overwrite."""

    @property
    def multiplies_on_cpu(self) -> bool:
        """Whether the runtime's products take the place of PyTorch's. No field, since saved settings travel."""
        return has_slower_library()

    @property
    def has_tuned_library(self) -> bool:
        """Whether they do so only where PyTorch's wait for memory."""
        return has_tuned_library()
