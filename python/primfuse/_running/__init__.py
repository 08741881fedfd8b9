"""One compiled graph, and what surrounds each call of its program."""

from collections.abc import Callable
from typing import Any, TypeAlias

# Runs a graph on a list of inputs, which it empties.
Run: TypeAlias = Callable[[list[Any]], Any]
