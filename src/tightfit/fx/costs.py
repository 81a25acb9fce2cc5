"""What each node of a graph costs in time and memory."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.optim import Optimizer

from .. import _torch
from ..graph import Graph
from ..manual.blocks import marks_suspended
from ..options import parse_options, require_optimizer
from ..record.operators import facts_of
from ..record.tensors import differentiable, leaves, tensors_in
from ..record.trace import Trace
from ..runtime.controller import Controller, require_supported
from ..runtime.dry import dry_trace
from ..runtime.footprint import Weights
from ..runtime.recording import current_recording
from ..runtime.stepping import innermost
from ..verifying.snapshot import Snapshot
from ..wrapper import BudgetedForward
from .module import require_graph_module


@dataclass(frozen=True)
class Costs:
    """What ``profile`` returns, and the solvers take."""

    module: GraphModule = field(repr=False)
    device: torch.device
    weight_bytes: int
    stepping_bytes: int
    """The peak of the optimizer's step."""
    nodes: tuple[Node, ...] = field(repr=False)
    first_ops: tuple[int, ...] = field(repr=False)
    """For each node, the number of operators before it."""
    constant: frozenset[int] = field(repr=False)
    """The nodes whose results need no gradient, such as masks."""
    collectives: frozenset[int] = field(repr=False)
    """The operators that communicate."""
    graph: Graph = field(repr=False)


def profile(
    module: GraphModule,
    example: Mapping[str, Any] | Sequence[Any] | Tensor,
    *,
    measure: bool = False,
    optimizer: Optimizer | None = None,
) -> Costs:
    """Find the costs of a training step. The module and the random state stay as they are.

    Args:
        example: The largest batch, as a tuple of positional arguments or a dict of keyword ones.
        measure: Run a real step, in as little memory as can be, and time it. Otherwise the costs
            come from fake tensors, and temporaries are estimated from above.
        optimizer: Count its state and its step, beside the weights and the gradients.
    """
    require_graph_module(module)
    require_optimizer(optimizer)
    if BudgetedForward.within(module):
        raise ValueError("The module has a budget already. Call tightfit.remove(module) first.")
    inputs, weights, walk = _arguments(module, example), Weights(module), _Walk(module)
    devices = (tensor.device for tensor in tensors_in(inputs))
    device = weights.device or next(devices, torch.device("cpu"))
    require_supported(device)
    with marks_suspended():
        trace = _measured(module, walk, inputs) if measure else _estimated(walk, inputs, device)
    if not trace.backward.seeds:
        raise ValueError("No output of the module needs a gradient, so there is no step to plan.")

    footprint = weights.footprint(device, [innermost(optimizer)] if optimizer else [], 0, 0)
    # Nothing guards the step when it runs, so the gradients count throughout, as they do when they
    # are accumulated, and so do the outputs.
    base = footprint.base_bytes(trace.outside_bytes, accumulating=True) + trace.output_bytes
    graph = trace.graph(accumulating=True)
    places = (node for node, ops in walk.spans() for _ in ops)
    ops = [
        replace(op, module=node.name, source="") for op, node in zip(graph.ops, places, strict=True)
    ]
    funcs = enumerate(known.func for known in trace.signatures)
    return Costs(
        module,
        device,
        footprint.weight_bytes,
        base + footprint.optimizer_step_bytes,
        tuple(module.graph.nodes),
        tuple(walk.first_ops),
        frozenset(walk.constant),
        frozenset(index for index, func in funcs if facts_of(func).asynchronous),
        replace(graph, ops=tuple(ops), forward_base_bytes=base, backward_base_bytes=base),
    )


def _arguments(module: GraphModule, example: object) -> tuple[Any, ...]:
    signature = inspect.signature(module.forward)
    try:
        if isinstance(example, Mapping):
            bound = signature.bind(**example)
        else:
            bound = signature.bind(*(example if isinstance(example, tuple | list) else [example]))
    except TypeError as error:
        raise TypeError(
            f"The example does not fit forward{signature}: {error}. Pass a tuple of positional "
            "arguments or a dict of keyword ones."
        ) from None
    bound.apply_defaults()
    return bound.args


class _Walk(Interpreter):
    """Runs the graph inside a recording, and notes which operators belong to which node."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.first_ops: list[int] = []
        self.constant: set[int] = set()

    def run_node(self, n: Node) -> Any:
        recording = current_recording()
        assert recording is not None
        self.first_ops.append(len(recording.recorder.tape.ops))
        result = super().run_node(n)
        if not any(tensor.requires_grad for tensor in tensors_in(result)):
            self.constant.add(len(self.first_ops) - 1)
        return result

    def spans(self) -> list[tuple[Node, range]]:
        ends = [*self.first_ops[1:], self.first_ops[-1]]
        return list(zip(self.graph.nodes, map(range, self.first_ops, ends), strict=True))


def _estimated(walk: _Walk, inputs: tuple[Any, ...], device: torch.device) -> Trace:
    try:
        return dry_trace(walk.module, walk.run, inputs, device)
    except _torch.FAKE_ERRORS as error:
        raise ValueError(
            f"Node {list(walk.graph.nodes)[len(walk.first_ops) - 1].name!r} cannot run on fake "
            "tensors, since it depends on their data or has no kernel for them. Pass measure=True."
        ) from error


def _measured(module: GraphModule, walk: _Walk, inputs: tuple[Any, ...]) -> Trace:
    """A cautious step measures every operator and every node."""
    controller, snapshot = Controller(parse_options("min", False, None, False)), Snapshot(module)
    inputs = _torch.map_tensors(
        lambda t: t.detach().clone().requires_grad_(t.requires_grad), inputs
    )
    try:
        with torch.enable_grad():
            output = controller(module, lambda: walk.run(*inputs), inputs, {}, "profile")
            outputs = differentiable(leaves(output))
            if ends := [tensor for tensor in outputs if tensor.numel() == 1] or outputs:
                torch.autograd.backward(ends, list(map(torch.ones_like, ends)))
    finally:
        snapshot.restore(gradients=True)
    return controller.atlases["profile"].latest.trace
