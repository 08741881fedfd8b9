"""Large programs of the kinds that people write, each made from a seed. cliffs.py searches them for slow ones."""

from .families import generate
from .program import Program

__all__ = ["Program", "generate"]
