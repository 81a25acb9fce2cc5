"""From a plan to the Python that carries it out. Nothing here imports torch."""

from .python import generate

__all__ = ["generate"]
