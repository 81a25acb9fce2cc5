"""Sums a plan up into a report."""

from collections.abc import Sequence
from dataclasses import replace

from ..graph import Graph, Plan, Split, StepKind
from ..plan import Planner
from ..runtime.needs import peak_place
from ..runtime.route import Situation
from ..runtime.site import Outcome
from ..runtime.tally import Tally
from .report import Decisions, Report


def build_report(outcome: Outcome, budget_bytes: int | None, tally: Tally) -> Report:
    footprint, trace = outcome.footprint, outcome.route.trace
    base = footprint.base_bytes(trace.outside_bytes)
    program = outcome.program or outcome.route.keep_all(Situation(base, base, False))
    graph, price = program.graph, program.price
    whole = replace(
        trace.graph(program.accumulating).unpinned(),
        forward_base_bytes=graph.forward_base_bytes or graph.backward_base_bytes,
        backward_base_bytes=graph.backward_base_bytes,
    )
    plain = Planner(whole).keep_all.price
    choices = outcome.route.choices
    decisions = _decisions(graph, program.plan, choices.splits)
    repeated_seconds = sum(graph.ops[split.op].seconds for split in choices.splits if split.repeats)
    communication = footprint.communication.lasting + footprint.communication.passing
    total = Decisions()
    for part in decisions.values():
        total.add(part)
    return Report(
        mode=outcome.mode,
        budget_bytes=budget_bytes,
        predicted_peak_bytes=price.peak_bytes,
        measured_peak_bytes=outcome.peak_bytes,
        plain_peak_bytes=plain.peak_bytes + choices.spared_bytes,
        peak_place=peak_place(graph, program),
        predicted_seconds=plain.seconds
        + price.recompute_seconds
        + price.stall_seconds
        + price.tax_seconds,
        measured_seconds=outcome.stopwatch.seconds() if outcome.stopwatch else None,
        plain_seconds=plain.seconds - repeated_seconds,
        planning_seconds=program.planning_seconds,
        bytes_by_kind={
            "weights": footprint.weight_bytes,
            "gradients": footprint.trainable_bytes,
            "optimizer state": footprint.optimizer_bytes,
            **({"communication": communication} if communication else {}),
            "inputs and other tensors": max(footprint.other_bytes, trace.outside_bytes),
            "activations kept": total.keep_bytes,
            "activations recomputed": total.recompute_bytes,
            "activations offloaded": total.offload_bytes,
            "activations split": total.split_bytes,
            "outputs left uncomputed": sum(choices.outputs.values()),
        },
        decisions=decisions,
        code=program.code,
        calls_by_mode={mode: tally.calls[mode] for mode in ("planned", "cautious", "plain")},
        total_planning_seconds=tally.planning_seconds,
    )


def _decisions(graph: Graph, plan: Plan, splits: Sequence[Split]) -> dict[str, Decisions]:
    timeline = plan.timeline
    offloaded = {copy.value for copy in plan.prefetches}
    stored = {span.value for span in plan.spans if span.start <= timeline.restored < span.end}
    by_module: dict[str, Decisions] = {}

    def of(op: int) -> Decisions:
        module = graph.ops[min(op, len(graph.ops) - 1)].module
        return by_module.setdefault(module, Decisions())

    for number in sorted(graph.saved | stored | offloaded):
        value = graph.values[number]
        if number in offloaded:
            of(value.born).offload_bytes += value.nbytes
        elif number in stored:
            of(value.born).keep_bytes += value.nbytes
        else:
            of(value.born).recompute_bytes += value.nbytes
    for op in timeline.indices[timeline.kinds == StepKind.REPLAY].tolist():
        of(op).recompute_seconds += graph.ops[op].seconds
    for split in splits:
        seconds = graph.ops[split.op].seconds if split.repeats else 0.0
        of(split.op).add(Decisions(0, 0, 0, split.extent.saved_bytes, split.chunks, seconds))
    return by_module
