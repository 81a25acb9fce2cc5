"""Checkpointed blocks of a forward call, and what recomputing each one takes and gives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from .step import Made, Reading, ancestry


@dataclass(eq=False)
class Block:
    """Consecutive operators, which are recomputed together when backward first needs one."""

    first_op: int
    children: list["Block"] = field(default_factory=list)
    wanted: set[int] = field(default_factory=set)
    """The values that it saves outside its children. ``connect`` adds the children's inputs."""
    inputs: set[int] = field(default_factory=set)
    """The roots and earlier values that it starts from."""

    def outside_in(self) -> Iterator["Block"]:
        pending = [self]
        while pending:
            yield (block := pending.pop())
            pending += block.children

    def connect(self, ops: Sequence[Reading], values: Sequence[Made]) -> None:
        """Work out ``wanted`` and ``inputs``, here and in all blocks within."""
        for block in reversed(list(self.outside_in())):
            block.wanted = block.wanted.union(*(child.inputs for child in block.children))
            given = _Given(values, block.first_op)
            chain = ancestry(ops, values, block.wanted, given)
            used = block.wanted.union(*(ops[index].reads for index in chain))
            block.inputs = {value for value in used if value in given}
            block.wanted -= block.inputs


@dataclass
class _Given:
    values: Sequence[Made]
    first_op: int

    def __contains__(self, value: object) -> bool:
        assert isinstance(value, int)
        producer = self.values[value].producer
        return producer is None or producer < self.first_op
