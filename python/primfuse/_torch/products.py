"""When the runtime may run matrix products in PyTorch's place."""

import functools

import torch
from torch._C import _get_fp32_precision_getter, _len_torch_dispatch_stack

# On Intel's CPUs. With 16, MKL is as often faster as slower.
_MAX_THREADS_AGAINST_MKL = 4


def has_wide_x86_vectors() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@functools.cache
def _cpu_vendor() -> str:
    try:
        with open("/proc/cpuinfo") as lines:
            return next((line for line in lines if line.startswith("vendor_id")), "").partition(":")[2].strip()
    except OSError:
        return ""


def has_tuned_library() -> bool:
    """MKL keeps its best code for Intel's CPUs."""
    return _cpu_vendor() == "GenuineIntel"


def has_slower_library() -> bool:
    """Whether PyTorch's products, or some of them, are slower than the runtime's on this CPU.

    This is a rule and not a measurement, so that processes on a machine with as many threads round alike.
    """
    if not torch.backends.mkl.is_available():
        return False
    if has_tuned_library():
        has_few_threads = torch.get_num_threads() <= _MAX_THREADS_AGAINST_MKL
        # Narrower vectors take so long over a block that waiting for the next counts for little.
        return has_few_threads and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return _cpu_vendor() == "AuthenticAMD" and has_wide_x86_vectors()


def multiplies_in_tf32() -> bool:
    return bool(_get_fp32_precision_getter("cuda", "matmul") == "tf32")


def product_switches() -> tuple[bool, bool]:
    """Whether nothing watches PyTorch's products or asks what only it provides, and whether they may use TF32."""
    are_usual = (
        not _len_torch_dispatch_stack()
        and _get_fp32_precision_getter("mkldnn", "matmul") != "bf16"
        and not torch._C._get_cublas_allow_fp16_accumulation()
        and torch._C._get_sm_carveout_experimental() is None
    )
    return are_usual, multiplies_in_tf32()
