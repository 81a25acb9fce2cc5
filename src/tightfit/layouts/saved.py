"""A layout as versioned JSON. Loading reads plain data, and checks all of it."""

import json
import math
import os
import uuid
from pathlib import Path
from typing import Any, TypeVar

from ..sharded import Axis, Cut, Form, Placement
from .layout import Candidate, Layout, PlacedWeight
from .levels import Level, Mesh

T = TypeVar("T")

_FORMAT, _VERSION = "tightfit layout", 1
_MOST_BYTES = 2**26
_PLAIN = {
    "node_size": int,
    "quantize_weights": bool,
    "quantize_gradients": int,
    "skips_weights": bool,
    "step_seconds": float,
    "activation_seconds": float,
    "least_seconds": float,
    "peak_bytes": int,
    "simulated": bool,
}


def save(layout: Layout, path: str | os.PathLike[str]) -> None:
    def layer(own: PlacedWeight) -> dict[str, Any]:
        dim, product, lookup = own.placement
        forms = {"product": product._asdict(), "lookup": lookup._asdict()}
        return {"kind": own.kind, "dim": dim} | forms

    def candidate(own: Candidate) -> dict[str, Any]:
        seconds = None if math.isinf(own.step_seconds) else own.step_seconds
        return own._asdict() | {"mesh": own.mesh._asdict(), "step_seconds": seconds}

    data = {
        "format": _FORMAT,
        "version": _VERSION,
        "mesh": layout.mesh._asdict(),
        **{name: getattr(layout, name) for name in _PLAIN},
        "levels": dict(layout.levels),
        "layers": {name: layer(own) for name, own in layout.layers.items()},
        "runners_up": list(map(candidate, layout.runners_up)),
        "shapes": dict(layout.shapes),
    }
    target = Path(path).expanduser()
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_text(json.dumps(data, indent=1) + "\n", encoding="utf-8")
        partial.replace(target)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(target)) from None


def load(path: str | os.PathLike[str]) -> Layout:
    remedy = "Pass a file that layout.save() wrote."
    try:
        with Path(path).expanduser().open("rb") as file:
            data = json.loads(file.read(_MOST_BYTES))
    except OSError as error:
        raise ValueError(
            f"The layout {path} cannot be read ({error.strerror}). {remedy}"
        ) from error
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON of at most 64 MiB ({error}). {remedy}") from error
    if not isinstance(data, dict) or data.get("format") != _FORMAT:
        raise ValueError(f"{path} is not a layout. {remedy}")
    if data.get("version") != _VERSION:
        raise ValueError(
            f"{path} has format version {data.get('version')!r:.20}, and this release reads "
            f"the number {_VERSION}. Upgrade tightfit if a later one wrote it."
        )
    try:
        return _checked(_parsed(data))
    except (KeyError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"The layout {path} is damaged: {cause}. {remedy}") from error


def _of(kind: type[T], value: Any, least: int = 0) -> T:
    value = float(value) if kind is float and type(value) is int else value
    in_range = type(value) not in (int, float) or least <= value < math.inf
    if type(value) is not kind or not in_range:
        raise ValueError(f"{value!r:.60} is not a valid {kind.__name__} there")
    checked: T = value
    return checked


def _parsed(data: dict[str, Any]) -> Layout:
    def mesh(own: Any) -> Mesh:
        return Mesh(*(_of(int, own[name], least=1) for name in Mesh._fields))

    def form(own: Any) -> Form:
        return Form(Axis(own["axis"]), _of(int, own["groups"], least=1))

    def layer(own: Any) -> PlacedWeight:
        dim = None if own["dim"] is None else _of(int, own["dim"])
        return PlacedWeight(
            Placement(dim, form(own["product"]), form(own["lookup"])), _of(str, own["kind"])
        )

    def candidate(own: Any) -> Candidate:
        seconds, peak = own["step_seconds"], own["peak_bytes"]
        return Candidate(
            mesh(own["mesh"]),
            _of(bool, own["quantized"]),
            math.inf if seconds is None else _of(float, seconds),
            None if peak is None else _of(int, peak),
        )

    shapes = _of(dict, data["shapes"]).items()
    plain: dict[str, Any] = {name: _of(kind, data[name]) for name, kind in _PLAIN.items()}
    return Layout(
        mesh=mesh(data["mesh"]),
        levels={name: Level(level) for name, level in _of(dict, data["levels"]).items()},
        layers={name: layer(own) for name, own in _of(dict, data["layers"]).items()},
        shapes={name: tuple(_of(int, size) for size in shape) for name, shape in shapes},
        runners_up=tuple(map(candidate, _of(list, data["runners_up"]))),
        **plain,
    )


def _checked(layout: Layout) -> Layout:
    if "" not in layout.levels or not layout.step_seconds:
        raise ValueError('it needs a level for "", and a step_seconds above zero')
    if not layout.node_size or layout.ranks % layout.node_size:
        raise ValueError(f"nodes of {layout.node_size} do not divide its {layout.ranks} ranks")
    if layout.quantize_gradients not in (0, 4, 8):
        raise ValueError("quantize_gradients is not 0, 4 or 8")
    for name, ((dim, *_), _) in layout.layers.items():
        shape = layout.shapes[name]
        if len(shape) != 2 or not (
            dim is None or (dim < 2 and Cut(dim).fits(shape, layout.mesh.tensor))
        ):
            raise ValueError(f"{name} cannot be divided along dimension {dim}")
    return layout
