"""The arguments of ``zeropp`` and DeepSpeed's keys for them, checked and put in one form."""

import difflib
import json
import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..options import parse_flag

_SECTION = "zero_optimization"
_WEIGHTS, _GRADIENTS = "zero_quantized_weights", "zero_quantized_gradients"
_PARTITION = "zero_hpz_partition_size"
_KEYS = (_WEIGHTS, _PARTITION, _GRADIENTS)
_UNSUPPORTED = {
    "zero_quantized_nontrainable_weights": f"{_WEIGHTS} covers the gather of frozen weights",
    "zeropp_loco_param": "pass error_feedback=True",
}


@dataclass(frozen=True)
class Settings:
    node_size: int | None
    quantize_weights: bool
    quantize_gradients: int
    """The bits of a code, or 0 for an exact reduction."""
    node_local_weights: bool
    error_feedback: bool

    @property
    def changes_gather(self) -> bool:
        return self.quantize_weights or self.node_local_weights


def parse_settings(
    node_size: object,
    quantize_weights: object,
    quantize_gradients: object,
    node_local_weights: object,
    error_feedback: object,
    config: object,
) -> Settings:
    settings = Settings(
        None if node_size is None else parse_count("node_size", node_size, "or leave it out"),
        parse_flag("quantize_weights", quantize_weights),
        parse_bits(quantize_gradients),
        parse_flag("node_local_weights", node_local_weights),
        parse_flag("error_feedback", error_feedback),
    )
    if config is not None:
        settings = _merge(settings, _keys_of(_load(config)))
    if settings.error_feedback and not settings.quantize_gradients:
        raise ValueError(
            "error_feedback=True corrects quantised gradients, and these are exact. "
            "Add quantize_gradients=True, or leave it out."
        )
    if settings.node_size and not (settings.changes_gather or settings.quantize_gradients):
        raise ValueError(
            f"node_size={node_size} changes nothing by itself. Add node_local_weights=True, "
            "quantize_weights=True or quantize_gradients=True, or leave it out."
        )
    return settings


def parse_bits(bits: object) -> int:
    if isinstance(bits, bool):
        return 4 * bits
    if not isinstance(bits, numbers.Integral) or int(bits) not in (4, 8):
        raise ValueError(
            f"quantize_gradients={bits!r:.60} is not valid. Pass True or 4 for int4, 8 for int8, "
            "or False."
        )
    return int(bits)


def parse_count(name: str, count: object, otherwise: str, place: str = "a node") -> int:
    message = (
        f"{name}={count!r:.60} is not valid. Give the ranks in {place} as an int, {otherwise}."
    )
    if isinstance(count, bool) or not isinstance(count, numbers.Integral):
        raise TypeError(message)
    if int(count) < 1:
        raise ValueError(message)
    return int(count)


def require_policy(mp_policy: object) -> None:
    from torch.distributed.fsdp import MixedPrecisionPolicy

    if not isinstance(mp_policy, MixedPrecisionPolicy | None):
        raise TypeError(
            f"mp_policy={mp_policy!r:.60} is not valid. Pass a "
            "torch.distributed.fsdp.MixedPrecisionPolicy, or leave it out."
        )


def _load(config: object) -> Mapping[Any, Any]:
    if isinstance(config, Mapping):
        return config
    if not isinstance(config, str | os.PathLike):
        raise TypeError(f"config={config!r:.60} is not valid. Pass a dict or a JSON file's path.")
    try:
        loaded = json.loads(Path(config).read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise ValueError(
            f"config={os.fspath(config)!r:.200} cannot be read ({error.strerror}). "
            "Pass a dict, or the path of a JSON file that every rank can open."
        ) from error
    except ValueError as error:
        raise ValueError(
            f"{config} is not valid JSON ({error}). Correct it, or pass config= a dict."
        ) from error
    if not isinstance(loaded, dict):
        raise ValueError(f'{config} holds no JSON object. Write {{"{_WEIGHTS}": true, ...}}.')
    return loaded


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in (*_KEYS, _SECTION) and found.get(key, value) != value:
            raise ValueError(f"{key} is given twice")
        found[key] = value
    return found


def _keys_of(config: Mapping[Any, Any]) -> dict[str, Any]:
    section = config.get(_SECTION, {})
    if not isinstance(section, Mapping):
        raise TypeError(
            f"{_SECTION}={section!r:.60} in the config is not valid. "
            f'Make it an object such as {{"{_WEIGHTS}": true}}.'
        )
    found: dict[str, Any] = {}
    for key, value in (*config.items(), *section.items()):
        if key in _KEYS:
            if found.setdefault(key, value) != value:
                raise ValueError(f"The config gives {key} two values. Keep the one in {_SECTION}.")
        elif key in _UNSUPPORTED:
            if value:
                raise ValueError(f"{key} is not supported. Remove it; {_UNSUPPORTED[key]}.")
        elif meant := difflib.get_close_matches(str(key).lower(), _KEYS, 1, 0.8):
            raise ValueError(f"The config's key {key!r} is not known. Write {meant[0]}.")
    if not found:
        raise ValueError(
            f"The config has none of {', '.join(_KEYS)}, at its top or in {_SECTION}. "
            "Add one, or leave config= out."
        )
    if section.get("stage", 3) != 3:
        raise ValueError(
            f"stage={section['stage']!r:.60} in the config is not valid for ZeRO++. "
            "Set stage to the number 3."
        )
    return found


def _merge(settings: Settings, keys: dict[str, Any]) -> Settings:
    def switch(key: str, on: object, name: str) -> bool:
        if not isinstance(on, bool):
            raise TypeError(f"{key}={on!r:.60} in the config is not valid. Write true or false.")
        if getattr(settings, name) and not on:
            raise ValueError(f"The config's {key} turns off what {name}= turns on. Drop one.")
        return on

    if _WEIGHTS in keys and switch(_WEIGHTS, keys[_WEIGHTS], "quantize_weights"):
        settings = replace(settings, quantize_weights=True)
    if _GRADIENTS in keys and switch(_GRADIENTS, keys[_GRADIENTS], "quantize_gradients"):
        settings = replace(settings, quantize_gradients=settings.quantize_gradients or 4)
    if _PARTITION in keys:
        off = type(keys[_PARTITION]) is int and not keys[_PARTITION]  # As DeepSpeed takes it.
        size = 1 if off else parse_count(_PARTITION, keys[_PARTITION], "or 1 to turn it off")
        if switch(_PARTITION, size > 1, "node_local_weights"):
            if settings.node_size not in (None, size):
                raise ValueError(
                    f"The config has {_PARTITION}={size}, but node_size={settings.node_size}. "
                    "Both are the ranks in a node, so drop one."
                )
            settings = replace(settings, node_local_weights=True, node_size=size)
    return settings
