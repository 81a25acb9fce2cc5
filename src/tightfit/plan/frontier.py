"""Priced choices, and the ones among them that nothing beats."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from .schedule import Choices, Trial


class Point(NamedTuple):
    """All that is remembered of a trial. Its plan is large, and quick to build again."""

    peak_bytes: int
    seconds: float
    choices: Choices

    @staticmethod
    def of(trial: Trial) -> "Point":
        return Point(trial.price.peak_bytes, trial.price.seconds, trial.choices)


def pareto(points: Iterable[Point]) -> list[Point]:
    """The points that no other beats, in order of rising peak and falling seconds."""
    front: list[Point] = []
    for point in sorted(points, key=lambda point: (point.peak_bytes, point.seconds)):
        if not front or point.seconds < front[-1].seconds:
            front.append(point)
    return front


def with_family(
    front: list[Point], size: int, price: Callable[[int], Point | None], most_trials: int
) -> list[Point]:
    """Add the members of a family, numbered from small to fast, without pricing them all.

    Between two members, none is smaller than the first or faster than the second. Where the
    frontier beats that corner, it beats them all. Elsewhere, bisect.
    """
    priced: dict[int, Point | None] = {}
    gaps = deque([(0, size - 1)] if size else [])
    while gaps and len(priced) < most_trials:
        low, high = gaps.popleft()
        priced |= {member: price(member) for member in (low, high) if member not in priced}
        small, fast = priced[low], priced[high]
        front = pareto([*front, *filter(None, (small, fast))])
        beaten = fast is None or any(
            point.peak_bytes <= small.peak_bytes and point.seconds <= fast.seconds
            for point in front
            if small
        )
        if high - low > 1 and not beaten:
            gaps += [(low, (low + high) // 2), ((low + high) // 2, high)]
    return front
