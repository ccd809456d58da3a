"""Which of a model's weights are hidden matrices, judged from its modules."""

from __future__ import annotations

import re
from collections.abc import Iterator

import torch
from torch import nn

#: The roles. A convolution is one matrix, and a stack of experts has one for each expert.
MATRIX, STACK, OTHER = "matrix", "stack", "other"

_CONVOLUTIONS = nn.modules.conv._ConvNd
_CONTAINERS = (nn.ParameterList, nn.ParameterDict)
#: What transformers, timm and fairseq call the layer that gives a model's output.
_HEAD = re.compile(
    r"(^|\.)((\w+_)?(head|classifier|projection)|score|qa_outputs|seq_relationship|adaptive_softmax)"
    r"(\.|$)"
)
_IN_A_LIST = re.compile(r"(^|\.)\d+\.")
#: In the name of a parameter that is a table or a vector, though it has several dimensions.
_NO_MATRIX = re.compile(r"bias|embed|token|(^|_)pos(ition.*|_.*)?$|gain|scale|gamma|A_log")


def _own_weights(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Its parameters, with those in its containers, such as the originals of a parametrisation."""
    yield from module.named_parameters(recurse=False)
    for name, child in module.named_children():
        if isinstance(child, _CONTAINERS) or name == "parametrizations":
            yield from child.named_parameters(prefix=name)


def _role(module: nn.Module, name: str, weight: torch.Tensor) -> str:
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) or "Norm" in type(module).__name__:
        return OTHER
    if _NO_MATRIX.search(name):
        return OTHER
    if nn.parameter.is_lazy(weight):
        return OTHER if getattr(module, "groups", 1) > 1 else MATRIX  # it may be depthwise
    if weight.ndim < 2:
        return OTHER
    if isinstance(module, _CONVOLUTIONS):
        is_depthwise = module.groups > 1 and weight.shape[1] == 1
        has_one_line = weight.shape[0] in (1, weight.numel())
        return OTHER if is_depthwise or has_one_line else MATRIX
    is_stack_of_columns = weight.ndim == 3 and weight.shape[-1] == 1
    if 1 in weight.shape[:2] or is_stack_of_columns:
        return OTHER
    return STACK if weight.ndim == 3 else MATRIX


def _heads(model: nn.Module, layers: dict[str, nn.Module]) -> list[nn.Module]:
    """The output layers: those that the model names, or else a linear layer at its end."""
    found = []
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings"):  # transformers'
            found.append(module.get_output_embeddings())  # type: ignore[operator]
    for name, module in layers.items():
        named = _HEAD.search(name)
        if named and not _IN_A_LIST.search(name[: named.end()]):
            found.append(module)
    heads = [module for module in found if isinstance(module, nn.Module)]
    last = list(layers.values())[-1:]
    return heads or [module for module in last if isinstance(module, nn.Linear | _CONVOLUTIONS)]


def roles_in(model: nn.Module) -> dict[torch.Tensor, str]:
    """The role of each of a model's weights. A tied one is OTHER if any of its uses is."""
    roles: dict[torch.Tensor, str] = {}
    layers: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        if isinstance(module, _CONTAINERS) or "parametrizations" in path.split("."):
            continue
        for name, weight in _own_weights(module):
            role = _role(module, name, weight)
            if role != OTHER or isinstance(module, nn.Linear | _CONVOLUTIONS):
                layers[path] = module
            if roles.get(weight) != OTHER:
                roles[weight] = role
    first_convolution = [x for x in layers.values() if isinstance(x, _CONVOLUTIONS)][:1]
    for module in (*_heads(model, layers), *first_convolution):
        roles |= dict.fromkeys(module.parameters(), OTHER)
    return roles
