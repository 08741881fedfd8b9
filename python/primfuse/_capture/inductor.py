"""The way in for libraries that cannot be told a back end's name."""

import contextlib
import dataclasses
import warnings
from collections.abc import Mapping

from .._options import Options
from .._torch.default_backend import standing_in_for_inductor
from .backend import backend


def replace_inductor() -> contextlib.AbstractContextManager[object]:
    """From here on, a `torch.compile` that asks for Inductor, or names no back end, gets primfuse.

    In a `with` statement, that ends with the block. A function keeps the back end that it was given, so this changes
    none that was wrapped earlier. `mode` and primfuse's own options apply. Inductor's are ignored, with one warning.
    """
    known = {field.name for field in dataclasses.fields(Options)}
    has_warned = False

    def own_options(options: Mapping[str, object]) -> Mapping[str, object]:
        nonlocal has_warned
        if (ignored := sorted(options.keys() - known)) and not has_warned:
            has_warned = True
            warnings.warn(f"primfuse replaces Inductor, and ignores its options: {', '.join(ignored)}", stacklevel=4)
        return {name: value for name, value in options.items() if name in known}

    return standing_in_for_inductor(backend, own_options)
