"""Which release of PyTorch this is."""

import torch


def is_older_than(version: str) -> bool:
    return bool(torch.__version__ < version)
