"""Every use of PyTorch's private interfaces, so that a new release of PyTorch changes one folder."""

# The extension would otherwise import this in the middle of a first call, where a fork could leave it half loaded.
from . import entry_points as entry_points
