"""Chen's square-root heuristic: checkpoints that balance what is stored against the largest run.

Algorithm 3 and appendix A of Chen et al., "Training Deep Nets with Sublinear Memory Cost" (2016).
It takes no budget, never nests, and recomputes each segment at most once.
"""

import math
from collections.abc import Sequence

import numpy as np

from .rotor import Segment

_GRID = 6


def chen_runs(chain: Sequence[Segment]) -> list[list[range]]:
    """For each size on the grid, the runs of segments to checkpoint. The last run is left out."""
    size = 0.0
    for _ in range(2):
        runs = _greedy(chain, size)
        stored = sum(chain[run[-1]].output_bytes for run in runs[:-1])
        size = math.sqrt(stored * max(sum(chain[at].saved_bytes for at in run) for run in runs))
    sizes = np.linspace(size / math.sqrt(2), size * math.sqrt(2), _GRID).tolist()
    return [_greedy(chain, size)[:-1] for size in sizes]


def _greedy(chain: Sequence[Segment], most_bytes: float) -> list[range]:
    runs, first, nbytes = [], 0, 0
    for at, segment in enumerate(chain):
        nbytes += segment.saved_bytes
        if nbytes > most_bytes or at == len(chain) - 1:
            runs.append(range(first, at + 1))
            first, nbytes = at + 1, 0
    return runs
