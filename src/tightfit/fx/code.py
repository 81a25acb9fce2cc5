"""Wraps the lines that ``torch.fx`` generates in ``with`` statements for the annotated regions."""

from collections import defaultdict
from collections.abc import Sequence

from torch.fx import Node

from .. import _torch
from .annotations import Region

_INDENT = " " * 4


def with_regions(
    nodes: Sequence[Node], regions: Sequence[Region], to: str, body: list[str]
) -> list[str]:
    """Call this while the graph generates its code, when a node's ``repr`` is its variable."""
    if not regions:
        return body
    package, taken = "tightfit", {repr(node) for node in nodes}
    while package in taken:
        package += "_"
    opening = defaultdict(list)
    for region in regions:
        opening[region.first].append(region)
    first = next(at for at, node in enumerate(nodes) if node.op != "placeholder")

    # The import stands in the function, since `to_folder` writes none but torch's own.
    lines = ["import tightfit" + (f" as {package}\n" if package != "tightfit" else "\n")]
    ends: list[int] = []
    for position, code in enumerate(_torch.code_by_node(body)):
        ends = [end for end in ends if end >= position]
        headers = [(region.last, _call(region, to)) for region in opening[position]]
        if position == first:
            inputs = ", ".join(["self", *map(repr, nodes[:first])])
            headers.insert(0, (len(nodes) - 2, f"recording({inputs}):"))
        for end, header in headers:
            lines.append(f"{_INDENT * len(ends)}with {package}.fx.{header}\n")
            ends.append(end)
        lines += [f"{_INDENT * len(ends)}{line}\n" for line in code.removesuffix("\n").split("\n")]
    return lines


def _call(region: Region, to: str) -> str:
    if region.recompute:
        name, arguments = "checkpointed", ["offload_inputs=True"] * region.inputs
    else:
        name = "offloaded"
        arguments = [f"inputs={region.inputs}", f"intermediates={region.intermediates}"]
    if arguments and to != "auto":
        arguments.append(f"to={_literal(to)}")
    comment = f"  # {', '.join(map(_literal, region.labels))}" if region.labels else ""
    return f"{name}({', '.join(arguments)}):{comment}"


def _literal(text: int | str) -> str:
    """``torch.fx`` drops any line that has a certain comment in it, even inside a string."""
    return repr(text).replace("#", r"\x23")
