"""Reads and writes ColossalAI's annotations in ``node.meta``."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral

from torch.fx import Node

CHECKPOINT, OFFLOAD = "activation_checkpoint", "activation_offload"
DEEPEST = 16
"""Python compiles at most 20 ``with`` statements inside each other."""

Label = int | str


@dataclass
class Region:
    """Consecutive nodes, by their positions."""

    first: int
    last: int
    labels: tuple[Label, ...]
    """One for each level of a checkpoint, one for an offload region, and none for a single node."""
    recompute: bool
    inputs: bool = False
    intermediates: bool = False


def read_regions(nodes: Sequence[Node]) -> list[Region]:
    """In the order in which they open. Any two are nested or apart."""
    regions: list[Region] = []
    latest: dict[tuple[bool, tuple[Label, ...]], Region] = {}
    spoken: dict[tuple[Label, ...], tuple[bool, Node]] = {}
    previous = -1

    def extend(position: int, recompute: bool, labels: tuple[Label, ...]) -> Region:
        region = latest.get((recompute, labels))
        if region is None:
            regions.append(region := Region(position, position, labels, recompute))
            latest[recompute, labels] = region
        elif region.last != previous:
            raise _contradiction(
                nodes[position],
                f"is in {_name(region)}, which ended at {nodes[region.last].name!r}",
                "A region is consecutive nodes: give this one another label, or give its label to "
                "the nodes in between.",
            )
        region.last = position
        return region

    for position, node in enumerate(nodes):
        labels, offload = _labels_of(node), _offload_of(node)
        if node.op in ("placeholder", "output") and (labels or offload):
            raise _contradiction(node, "computes nothing", "Annotate the nodes that do.")
        # Fetching a weight is no work, so it does not end a region.
        if node.op in ("placeholder", "get_attr") and not (labels or offload):
            continue
        around = [extend(position, True, labels[: depth + 1]) for depth in range(len(labels))]
        if isinstance(offload, tuple):
            region = extend(position, False, offload[:1])
            if region.first == position:
                region.inputs, region.intermediates = offload[1:]
            elif (region.inputs, region.intermediates) != offload[1:]:
                raise _contradiction(
                    node,
                    f"asks {_name(region)} for other tensors than {nodes[region.first].name!r}",
                    "Give all of a region's nodes the same list.",
                )
        elif offload is not None and around:
            said, speaker = spoken.setdefault(labels, (offload, node))
            if said != offload:
                raise _contradiction(
                    node,
                    f"has {OFFLOAD}={offload}, but {speaker.name!r} in the same region has {said}",
                    "Remove one of the two.",
                )
            for region in around:
                region.inputs |= offload and (region is around[-1] or region.first == position)
        elif offload:
            regions.append(Region(position, position, (), False, inputs=True))
        previous = position

    regions = [r for r in regions if r.recompute or r.inputs or r.intermediates]
    # Around the same nodes, an offload takes what the checkpoint stores.
    regions.sort(key=lambda r: (r.first, -r.last, r.recompute, len(r.labels)))
    _check_nesting(nodes, regions)
    return regions


def write_checkpoints(nodes: Sequence[Node], spans: Iterable[range]) -> None:
    """Replace all annotations with checkpoints at these positions, which are nested or apart."""
    paths: list[list[int | None]] = [[] for _ in nodes]
    children: dict[tuple[int | None, ...], int] = {}
    for span in sorted(spans, key=lambda span: (span.start, -span.stop)):
        parent = tuple(paths[span.start])
        label = children[parent] = children.get(parent, -1) + 1
        for position in span:
            paths[position].append(label)
    depth = max(map(len, paths), default=0)
    for node, path in zip(nodes, paths, strict=True):
        node.meta.pop(OFFLOAD, None)
        node.meta.pop(CHECKPOINT, None)
        if path and node.op not in ("placeholder", "output"):
            node.meta[CHECKPOINT] = path[0] if depth == 1 else path + [None] * (depth - len(path))


def _labels_of(node: Node) -> tuple[Label, ...]:
    given = node.meta.get(CHECKPOINT)
    labels = list(given) if isinstance(given, list | tuple) else [given]
    while labels and labels[-1] is None:
        labels.pop()
    if not all(map(_is_label, labels)):
        raise _contradiction(
            node,
            f"has {CHECKPOINT}={given!r:.60}",
            "Use an int or a string, or a list with one for each level. None may only pad its end.",
        )
    if len(labels) > DEEPEST:
        raise _contradiction(
            node, f"is in {len(labels)} nested checkpoints", f"Use at most {DEEPEST} levels."
        )
    return tuple(map(_plain, labels))


def _offload_of(node: Node) -> bool | tuple[Label, bool, bool] | None:
    given = node.meta.get(OFFLOAD)
    match given:
        case None | bool():
            return given
        case [label, bool(inputs), bool(intermediates)] if _is_label(label):
            return _plain(label), inputs, intermediates
    raise _contradiction(
        node,
        f"has {OFFLOAD}={given!r:.60}",
        "Use True, or [region, inputs, intermediates] such as [0, True, False].",
    )


def _is_label(label: object) -> bool:
    return isinstance(label, Integral | str) and not isinstance(label, bool)


def _plain(label: object) -> Label:
    """Labels go into comments, where a subclass's own ``repr`` must not."""
    return int(label) if isinstance(label, Integral) else str.__str__(label)


def _check_nesting(nodes: Sequence[Node], regions: list[Region]) -> None:
    around: list[Region] = []
    for region in regions:
        around = [outer for outer in around if outer.last >= region.first]
        if around and around[-1].last < region.last:
            raise _contradiction(
                nodes[region.first],
                f"begins {_name(region)} inside {_name(around[-1])}, which ends first",
                "Make one lie within the other, or keep them apart.",
            )
        around.append(region)


def _name(region: Region) -> str:
    labels = region.labels[0] if len(region.labels) == 1 else list(region.labels)
    return f"{'checkpoint' if region.recompute else 'offload'} region {labels!r:.60}"


def _contradiction(node: Node, problem: str, remedy: str) -> ValueError:
    return ValueError(f"Node {node.name!r} {problem}. {remedy}")
