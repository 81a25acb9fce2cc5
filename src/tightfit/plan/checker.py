"""Walks a plan action by action, as the runtime will, and rejects one that cannot run.

It shares no logic with the simulator or the solvers, so a fault in those shows up here.
"""

from ..graph import Action, Graph, Plan, StepKind, Verb


class InvalidPlanError(Exception):
    """The plan reads what is not there, loses a root, or overruns a limit."""


def check(graph: Graph, plan: Plan, budget_bytes: int | None = None) -> int:
    """Return the plan's peak in bytes, or raise ``InvalidPlanError``."""
    walk = _Walk(graph)
    for step, (kind, index, actions) in enumerate(plan.steps()):
        released = {action.value for action in actions if action.verb is Verb.RELEASE}
        made = walk.step(kind, index, released)
        for action in actions:
            if kind is StepKind.NODE:
                served = action.verb is Verb.RELEASE and action.value in graph.stages[index].uses
                _require(served, f"step {step} acts in the middle of a stage")
            walk.act(action, made)
    _require(walk.stage == len(graph.stages), "a stage is missing")
    _require(not walk.held, f"values {sorted(walk.held)} are never released")
    if budget_bytes is not None:
        _require(walk.peak <= budget_bytes, f"the peak of {walk.peak} bytes is over the budget")
    return walk.peak


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise InvalidPlanError(problem)


class _Walk:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.peak = 0
        self.stage = 0
        self.held: set[int] = set()
        self.arriving: set[int] = set()
        self.copies = dict(graph.offloaded)
        self.room = [link.capacity_bytes for link in graph.links]
        self.charged: set[int] = set()
        """Held values that the model itself has let go of."""
        self.charged_bytes = 0
        self.position = len(graph.ops) + 1 if graph.restart else -1
        self.born_at: dict[int, list[int]] = {}
        self.freed_at: dict[int, list[int]] = {}
        for number, value in enumerate(graph.values):
            self.born_at.setdefault(value.born, []).append(number)
            self.freed_at.setdefault(max(value.born, value.freed), []).append(number)

    def step(self, kind: StepKind, index: int, released: set[int]) -> set[int]:
        """Account for one step, and return the values that may be kept after it."""
        graph = self.graph
        if kind in (StepKind.FORWARD, StepKind.TURN) and graph.restart:
            return set(graph.roots) - set(graph.offloaded)
        self._advance()
        if kind is StepKind.FORWARD:
            op = graph.ops[index]
            self._reach(graph.forward_base_bytes + op.live_bytes + op.workspace_bytes)
        elif kind is StepKind.TURN:
            self._reach(graph.forward_base_bytes + graph.turn_bytes)
        elif kind is StepKind.REPLAY:
            return self._replay(index, released)
        elif kind is StepKind.NODE:
            _require(index == self.stage, "the stages are out of order")
            self._read(graph.stages[index].uses)
            self._reach(graph.backward_base_bytes + graph.stages[index].node_bytes)
            self.stage += 1
        else:
            self._reach(graph.backward_base_bytes + graph.stages[index].tail_bytes)
        return {v for v in self.born_at.get(self.position, ()) if graph.values[v].storable}

    def act(self, action: Action, made: set[int]) -> None:
        verb, value, link = action
        if verb is Verb.KEEP:
            _require(value in made and value not in self.held, f"value {value} cannot be kept")
            self._hold(value)
        elif verb is Verb.OFFLOAD:
            self._read((value,))
            _require(value not in self.copies, f"value {value} is offloaded twice")
            self.copies[value] = link
            self.room[link] -= self.graph.values[value].nbytes
            _require(self.room[link] >= 0, f"{self.graph.links[link].name} is over capacity")
        elif verb is Verb.RELEASE:
            self._release(value)
        elif verb is Verb.PREFETCH:
            absent = value not in self.held and self.copies.get(value) == link
            _require(absent, f"value {value} cannot be prefetched")
            self._hold(value)
            self._charge(value)
            self.arriving.add(value)
        else:
            self.arriving.discard(value)

    def _advance(self) -> None:
        for value in self.freed_at.get(self.position, ()):
            if value in self.held:
                self._charge(value)
        self.position += 1

    def _replay(self, index: int, released: set[int]) -> set[int]:
        graph, op = self.graph, self.graph.ops[index]
        _require(bool(op.makes), f"operator {index} cannot be replayed")
        self._read(op.reads)
        new_bytes = op.workspace_bytes + sum(graph.values[value].nbytes for value in op.makes)
        if op.overwrites in released and op.overwrites not in graph.roots:
            new_bytes -= graph.values[op.overwrites].nbytes
        self._reach(graph.backward_base_bytes + graph.stages[self.stage].entry_bytes + new_bytes)
        return set(op.makes)

    def _read(self, values: tuple[int, ...]) -> None:
        for value in values:
            _require(value in self.held, f"value {value} is read after its release")
            _require(value not in self.arriving, f"value {value} is read before it arrives")

    def _hold(self, value: int) -> None:
        self.held.add(value)
        if self.position > self.graph.values[value].freed:
            self._charge(value)

    def _charge(self, value: int) -> None:
        if value not in self.charged:
            self.charged.add(value)
            self.charged_bytes += self.graph.values[value].nbytes

    def _release(self, value: int) -> None:
        self._read((value,))
        needed = self.graph.roots.get(value, -1) >= self.stage
        _require(not needed or value in self.copies, f"root {value} is lost too early")
        self.held.remove(value)
        if value in self.charged:
            self.charged.remove(value)
            self.charged_bytes -= self.graph.values[value].nbytes

    def _reach(self, nbytes: int) -> None:
        self.peak = max(self.peak, nbytes + self.charged_bytes)
