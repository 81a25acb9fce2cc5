"""Plain data: a training step, and a plan for it. Nothing here imports torch."""

from .blocks import Block
from .plan import Action, Plan, Span, StepKind, Timeline, Transfer, Verb
from .scale import scaled
from .splits import Extent, Source, Split, SplitChoices
from .step import SMALLEST_TRANSFER_BYTES, Graph, Link, Op, Pin, Stage, Value, ancestry

__all__ = [
    "SMALLEST_TRANSFER_BYTES",
    "Action",
    "Block",
    "Extent",
    "Graph",
    "Link",
    "Op",
    "Pin",
    "Plan",
    "Source",
    "Span",
    "Split",
    "SplitChoices",
    "Stage",
    "StepKind",
    "Timeline",
    "Transfer",
    "Value",
    "Verb",
    "ancestry",
    "scaled",
]
