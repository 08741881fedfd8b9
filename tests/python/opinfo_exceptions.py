"""Where the OpInfo suite asks for less than eager's answer from generated code, and why."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Excuse:
    check: str
    """What is not asked: "all", "strides", "zero signs", "accuracy", "aliasing", "fallback" or "refusal"."""
    reason: str
    ops: str = ".*"
    """A pattern for the whole name of an OpInfo."""
    cases: str = ""
    """A pattern to search for in `name-dtype-mode-place`."""
    detail: str = ""
    """A pattern to search for in the name of the op that PyTorch runs, or in the message of the refusal."""

    def covers(self, check, case, detail):
        return (
            check == self.check
            and re.match(f"({self.ops})-", case)
            and re.search(self.cases, case)
            and re.search(self.detail, detail)
        )


EXCEPTIONS = [
    Excuse("all", "the result is uninitialised", ops=r"(new_)?empty.*|resize_|resize_as_"),
    Excuse(
        "all",
        "the result is random: test_random.py checks its distribution",
        ops=r"rand.*|.*dropout.*|bernoulli|normal.*|log_normal|multinomial|uniform|cauchy|exponential|geometric"
        r"|.*rrelu|.*fractional_max.*|.*_lowrank",
    ),
    Excuse("all", "it compiles CUDA C of its own, outside any graph", ops=r"jiterator.*"),
]
