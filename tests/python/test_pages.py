"""Large new tensors on a CPU ask for huge pages."""

import re
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages")


def asks_for_huge_pages(address):
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    return next("hg" in flags.split() for start, end, flags in mappings if int(start, 16) <= address < int(end, 16))


def test_a_large_result_asks_for_huge_pages():
    column, row = torch.arange(4096.0)[:, None], torch.arange(3000.0)
    result = torch.compile(lambda x, y: x + y, backend="primfuse")(column, row)
    assert asks_for_huge_pages(result.data_ptr() + result.nbytes // 2)
    assert torch.equal(result, column + row)
