"""The arguments of ``apply``, checked and put in one form."""

import math
import numbers
import os
import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Literal

from torch.optim import Optimizer

from .record.marks import Mark
from .record.tape import Destination
from .transfer import spill_folder

_EXAMPLES = 'Pass bytes as an int, or text such as "20GiB", "20 GB", "90%", "auto" or "min".'
_SIZE = re.compile(r"([0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})\s*(%|[kmgt]i?b|b|bytes|)")
_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}

Size = int | Fraction
"""Bytes, or a share of the memory that there is."""
Budget = Size | Literal["auto", "min"]


@dataclass(frozen=True)
class Options:
    budget: Budget
    host: bool
    """Whether an accelerator may offload to pinned memory."""
    disk: Path | None
    host_limit: Size | None
    split: bool
    mark: Mark | None = None
    """What a policy says of operators."""
    partition: bool = False
    """Whether tensor-parallel ranks store replicated activations in slices."""


def parse_options(
    budget: object, offload: object, host_limit: object, split: object, partition: object = False
) -> Options:
    split, partition = parse_flag("split", split), parse_flag("partition_activations", partition)
    disk = None
    if offload is True:
        disk = spill_folder(None)
    elif offload is not False and offload != "auto":
        if not isinstance(offload, str | os.PathLike) or offload == "":
            raise TypeError(
                f"offload={offload!r} is not valid. Pass 'auto', True, False or a folder."
            )
        disk = spill_folder(offload)
    limit = _parse_limit(host_limit)
    return Options(parse_budget(budget), offload is not False, disk, limit, split, None, partition)


def parse_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name}={value!r:.60} is not valid. Pass True or False.")
    return value


def require_optimizer(optimizer: object) -> None:
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer= takes a torch optimizer, not {type(optimizer).__name__}. "
            "Pass one such as torch.optim.AdamW(model.parameters()), or leave it out."
        )


def parse_destination(to: object, host_limit: object) -> Destination:
    if not isinstance(to, str | os.PathLike) or to == "":
        raise TypeError(f"to={to!r:.60} is not valid. Pass 'auto', 'disk' or a folder.")
    word, limit = _normal(to) if isinstance(to, str) else None, _parse_limit(host_limit)
    if word == "auto":
        return Destination(None, limit)
    return Destination(
        spill_folder(
            None if word == "disk" else to, "to", "'disk', or 'auto' for pinned host memory"
        ),
        limit,
    )


def _parse_limit(limit: object) -> Size | None:
    examples = 'Pass a size such as "64GiB" or "50%".'
    return None if limit is None else _parse_size("host_limit", limit, examples)


def parse_budget(budget: object) -> Budget:
    word = _normal(budget) if isinstance(budget, str) else None
    if word == "auto":
        return "auto"
    if word == "min":
        return "min"
    return _parse_size("budget", budget, _EXAMPLES)


def _normal(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().lower()


def _parse_size(name: str, size: object, examples: str) -> Size:
    def wrong(reason: str) -> str:
        return f"{name}={size!r:.60} {reason}. {examples}"

    if isinstance(size, bool) or not isinstance(size, str | numbers.Real):
        raise TypeError(wrong("is not a size"))
    if isinstance(size, str):
        match = _SIZE.fullmatch(_normal(size))
        if not match:
            raise ValueError(wrong("is not a number with a unit"))
        amount, unit = Fraction(match[1]), match[2]
        if unit == "%":
            if not 0 < amount <= 100:
                raise ValueError(wrong("is not a share between 0 and 100%"))
            return amount / 100
        if not unit and amount < 1024:
            raise ValueError(wrong("has no unit"))
        nbytes = int(amount * (1024 if "i" in unit else 1000) ** _POWERS.get(unit[:1], 0))
    elif isinstance(size, numbers.Integral):
        nbytes = int(size)
    # A small float is far more likely to mean a share or gigabytes than bytes.
    elif math.isfinite(size) and float(size) >= 1024:
        nbytes = int(float(size))
    else:
        raise ValueError(wrong("is not a number of bytes"))
    if nbytes <= 0:
        raise ValueError(wrong("is not above zero"))
    return nbytes
