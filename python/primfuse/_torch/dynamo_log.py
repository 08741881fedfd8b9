"""What Dynamo knows of graph breaks and recompilations, as sentences for the user."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.utils import guard_failures


@contextlib.contextmanager
def noting_breaks() -> Iterator[list[str]]:
    """Collects the breaks of what is compiled meanwhile, each once."""
    found: list[str] = []
    log = InstructionTranslatorBase.log_graph_break

    def note(translator: Any, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(("code_options", "reason", "exc"), args, strict=False)) | kwargs
        frame = (getattr(given.get("exc"), "real_stack", None) or [translator.frame_summary()])[-1]
        reason = str(given.get("exc") or given.get("reason")).strip().partition("\n")[0]
        finding = f"Dynamo breaks the graph at {frame.filename}:{frame.lineno}: {reason}"
        # A break in a callee is raised again in each of its callers.
        if finding not in found and not getattr(given.get("exc"), "logged", False):
            found.append(finding)
        log(translator, *args, **kwargs)

    with mock.patch.object(InstructionTranslatorBase, "log_graph_break", note):
        yield found


def recompilations(function: Any) -> list[str]:
    """Why this process has compiled `function` again, or for None any function. A change of back end is left out."""
    code = getattr(function.forward if isinstance(function, torch.nn.Module) else function, "__code__", None)
    found = []
    for own, failures in list(guard_failures.items()):
        reasons = [str(failure) for failure in failures]
        reasons = [re.sub(r"^\d+/\d+: |\s+#.*", "", reason.partition("\n")[0]) for reason in reasons]
        reasons = [reason for reason in reasons if reason and "BACKEND_MATCH" not in reason]
        if reasons and (function is None or own is code):
            place = f"{own.co_name} at {own.co_filename}:{own.co_firstlineno}"
            found.append(f"Dynamo has compiled {place} again, last because this failed: {reasons[-1]}")
    return found
