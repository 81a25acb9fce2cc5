"""Spends spare memory on time: holds values instead of replaying or offloading them.

A greedy knapsack over the memory profile. Moves are taken in order of seconds saved per byte,
as long as every step that they touch stays under the ceiling.
"""

import heapq
from dataclasses import dataclass, field

from ..graph import Graph, Link
from .schedule import FORWARD, Choices, Trial


@dataclass(slots=True)
class _Move:
    gain_seconds: float
    holds: list[tuple[int, int, int, int]] = field(default_factory=list)
    """For each value: its number, the stage to hold it from, and the steps to bridge."""
    possible: bool = True
    feeds: "_Move | None" = None
    """The only replay that reads this one's results, if there is only one."""
    taken: bool = False


def fill(graph: Graph, trial: Trial, ceiling_bytes: int) -> Choices:
    """Choices that should be faster than ``trial``'s, and should peak under the ceiling."""
    moves = _replay_moves(graph, trial) + _offload_moves(graph, trial)
    room = ceiling_bytes - trial.price.profile
    hold_from, away = list(trial.choices.hold_from), dict(trial.choices.away)

    def rank(number: int) -> tuple[float, int, int]:
        move = moves[number]
        nbytes = sum(graph.values[hold[0]].nbytes for hold in move.holds)
        # Among equal blocks the latest goes first: it is held for the shortest time.
        return -round(move.gain_seconds / (nbytes + 1) * 1e15), -move.holds[0][2], number

    queue = [rank(number) for number, move in enumerate(moves) if move.possible]
    heapq.heapify(queue)
    while queue:
        entry = heapq.heappop(queue)
        move = moves[entry[-1]]
        if _redundant(move):
            continue
        if (current := rank(entry[-1])) != entry:
            heapq.heappush(queue, current)
            continue
        nbytes = sum(graph.values[hold[0]].nbytes for hold in move.holds)
        first = min(hold[2] for hold in move.holds)
        window = room[first + 1 : move.holds[0][3] + 1]
        if len(window) and window.min() < nbytes:
            continue
        window -= nbytes
        move.taken = True
        for value, stage, _, _ in move.holds:
            hold_from[value] = stage
            away.pop(value, None)
        reader = move.feeds
        while reader:
            reader.gain_seconds -= move.gain_seconds
            reader = reader.feeds
    return Choices(hold_from, away, ceiling_bytes)


def _redundant(move: _Move) -> bool:
    reader = move.feeds
    while reader and not reader.taken:
        reader = reader.feeds
    return reader is not None


def _replay_moves(graph: Graph, trial: Trial) -> list[_Move]:
    """One move per replay: hold its results from their previous life instead."""
    timeline = trial.plan.timeline
    ops, stages = timeline.indices.tolist(), timeline.stages.tolist()
    moves: dict[int, _Move] = {}
    readers: dict[int, set[int]] = {}
    for life, steps in trial.reads.items():
        number, step = life.value, life.start
        if step <= timeline.restored:
            continue
        if step not in moves:
            moves[step], readers[step] = _Move(graph.ops[ops[step]].seconds), set()
        move, value, lives = moves[step], graph.values[number], trial.lives[number]
        readers[step].update(steps)
        if life is not lives[0]:
            move.possible = False  # Holding it now would also bridge all its later lives.
        elif len(lives) > 1 and (value.storable or lives[1].start > timeline.restored):
            move.holds.append((number, stages[lives[1].start], lives[1].end, step))
        elif value.storable:
            move.holds.append((number, FORWARD, 0 if graph.restart else value.freed, step))
        else:
            move.possible = False
    for step in sorted(moves):
        if len(readers[step]) == 1 and (reader := moves.get(readers[step].pop())):
            moves[step].feeds = reader
            reader.gain_seconds += moves[step].gain_seconds
    return list(moves.values())


def _offload_moves(graph: Graph, trial: Trial) -> list[_Move]:
    """One move per offloaded value: keep it instead."""
    plan = trial.plan
    sizes = [graph.values[copy.value].nbytes for copy in plan.offloads]
    links = [graph.links[copy.link] for copy in plan.offloads]
    durations = list(map(Link.out_seconds, links, sizes))
    # Stalls are shared out by time on a link. Without any, the slowest link is still spared first.
    stall_share = max(trial.price.stall_seconds / (sum(durations) or 1.0), 1e-3)
    back_at = {copy.value: copy.start for copy in plan.prefetches}
    moves = []
    for copy, nbytes, link, duration in zip(plan.offloads, sizes, links, durations, strict=True):
        gain = 2 * link.tax_seconds(nbytes) + stall_share * duration
        until = back_at.get(copy.value, trial.lives[copy.value][0].end)
        possible = copy.value not in graph.pinned_away
        moves.append(_Move(gain, [(copy.value, FORWARD, copy.wait, until)], possible))
    return moves
