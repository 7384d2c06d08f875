"""Renames and converts a checkpoint's tensors by transformers' own tables, as `from_pretrained` does."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autoplan.weights.safetensors_files import Box, SavedTensor

# A key in the file, the converter's pattern that it matched, and its tensor.
Part = tuple[str, str, SavedTensor]


def under_model_keys(model: Any, tensors: Mapping[str, SavedTensor]) -> dict[str, SavedTensor]:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    keys, prefix = model.state_dict(), model.base_model_prefix
    found: dict[str, SavedTensor] = {}
    parts: dict[str, list[Part]] = {}
    for key in sorted(tensors, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, keys)
        if name not in keys and key in keys:
            name, pattern = key, None
        if pattern is None or name not in keys:
            found[name] = tensors[key]
        else:
            parts.setdefault(name, []).append((key, pattern, tensors[key]))
    for name, group in parts.items():
        converter = next(each for each in converters if group[0][1] in each.source_patterns)
        convert = partial(_convert, model, converter, name, group)
        for target, outline in convert(lambda saved: torch.empty(saved.shape, device="meta")).items():
            found[target] = SavedTensor(tuple(outline.shape), partial(_read_converted, convert, target))
    return found


def _convert(
    model: Any, converter: Any, name: str, parts: Sequence[Part], read: Callable[[SavedTensor], Tensor]
) -> dict[str, Tensor]:
    converter = copy.deepcopy(converter)
    for key, pattern, saved in parts:
        converter.add_tensor(name, key, pattern, partial(read, saved))
    converted = converter.convert(name, model=model, config=model.config)
    return {target: x[0] if isinstance(x, list) else x for target, x in converted.items()}


def _read_converted(convert: Callable[..., dict[str, Tensor]], target: str, box: Box) -> Tensor:
    return convert(SavedTensor.read)[target][tuple(box)]
