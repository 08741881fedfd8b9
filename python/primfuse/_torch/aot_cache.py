"""What a compiled graph needs in order to be kept in AOTAutograd's cache."""

from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache
from torch._inductor.output_code import OutputCode

__all__ = ["BypassAOTAutogradCache", "OutputCode"]
