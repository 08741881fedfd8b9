"""The exceptions of primfuse. The extension module raises these too."""


class Error(RuntimeError):
    """The base of every error that primfuse raises."""


class UnsupportedError(Error):
    """The program is valid, but primfuse cannot compile some part of it."""


class OutOfRangeError(Error, IndexError):
    """A kernel met an index out of range. PyTorch raises `IndexError` or `RuntimeError` there, by operator."""


class OverlapError(Error):
    """An input that the program writes shares memory with another. Nothing has run."""


class FallbackWarning(UserWarning):
    """PyTorch runs a graph, a body of code or a costly op, because primfuse could not compile it."""
