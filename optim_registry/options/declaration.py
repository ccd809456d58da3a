"""What an optimizer class declares: its options, its rule, and the signature that follows."""

from __future__ import annotations

import dataclasses
import inspect
import typing
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from typing_extensions import dataclass_transform

from ..sweeps import Tensors
from ..sweeps.compiler.tracing import Program, Structure
from ..sweeps.runtime.state import program_for
from .constructor import constructor_for, is_generated
from .option import Option, option, parse_options

#: Options that say how a step runs, not what it computes. They belong to the run.
RUN_OPTIONS = frozenset({"fused", "in_backward", "foreach", "capturable", "differentiable"})
#: A saved group without this option is another library's.
OPTION_OF_EVERY_RULE = "stochastic_rounding"
#: Options that a group of format 1 lacks, with the values that it had in effect.
ADDED_OPTIONS = {"state_dtype": "float32"}
_NEVER_NEGATIVE = ("lr", "weight_decay")  # in any optimizer


@dataclass_transform(field_specifiers=(option,), eq_default=False)
class Declared(torch.optim.Optimizer):
    """The half of `Optimizer` that belongs to the class, and that loading a checkpoint needs.

    It collects the `option()` attributes. Editors read them as they read a dataclass's fields.
    """

    options: ClassVar[Mapping[str, Option]] = {}
    #: False if another library saves this rule's state without a step count, which then loads as 0.
    original_counts_steps: ClassVar[bool] = True
    #: Keys in another library's state that this rule has no use for, and that a load drops.
    unused_foreign_state: ClassVar[tuple[str, ...]] = ()
    #: The name of fairseq's own optimizer with this rule and state, if it differs from our name.
    name_in_fairseq: ClassVar[str | None] = None
    #: The option that `Optimizer` declares. The back end decides the state's order in memory.
    fused: bool | None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        options = dict(cls.options)
        declared = {name: x for name, x in vars(cls).items() if isinstance(x, Option)}
        annotations = inspect.get_annotations(cls, eval_str=bool(declared))
        if declared:  # as text, they would be looked up in `__module__`, which a class may change
            cls.__annotations__ = annotations
        for name, declaration in declared.items():
            options[name] = dataclasses.replace(
                declaration, name=name, annotation=annotations.get(name, Any)
            )
            delattr(cls, name)  # the values live in `param_groups`
        cls.options = dict(sorted(options.items(), key=lambda item: item[1].kw_only))
        if Declared not in cls.__bases__ and not _has_own_constructor(cls):
            cls.__init__ = constructor_for(cls, cls.options)  # type: ignore[method-assign]

    @staticmethod
    def rule(x: Tensors, o: Any) -> None:
        """One step for one tensor. `o` has the group's options as attributes."""
        raise NotImplementedError

    @staticmethod
    def roles_in(model: torch.nn.Module) -> Mapping[torch.Tensor, str]:
        """A word for each of a model's weights, which the rule then reads as `x.role`."""
        return {}

    @classmethod
    def has_roles(cls) -> bool:
        """Whether the class defines `roles_in`."""
        return cls.roles_in is not Declared.roles_in

    @classmethod
    def check(cls, options: Mapping[str, Any]) -> None:
        """Raise ValueError if a group's options contradict each other."""

    @classmethod
    def check_sparse(cls, options: Mapping[str, Any]) -> None:
        """Raise unless a zero gradient changes nothing, so that absent rows can be skipped."""
        raise RuntimeError(f"{cls.__name__} does not support sparse gradients")

    @classmethod
    def from_foreign(cls, group: dict[str, Any]) -> None:
        """Mend, in place, a group that another library saved with other keys or meanings."""

    @classmethod
    def program(cls, options: Structure, weight: torch.Tensor, role: str) -> Program:
        """The traced rule for one weight."""
        return program_for(cls.rule, options, weight, role)


def _has_own_constructor(cls: type) -> bool:
    """Whether `cls`, or an ancestor below the base that takes the options, defines `__init__`."""
    below_base = cls.__mro__[: cls.__mro__.index(Declared) - 1]
    inits = [vars(base)["__init__"] for base in below_base if "__init__" in vars(base)]
    return not all(map(is_generated, inits))


def options_of(cls: type) -> Mapping[str, Option]:
    """The options of one of our classes, or those in the signature of any other optimizer."""
    if issubclass(cls, Declared):
        return cls.options
    _, *parameters = inspect.signature(cls).parameters.values()
    return {
        p.name: Option(
            p.default,
            f"See {cls.__module__}.{cls.__qualname__}.",
            range="[0, inf)" if p.name in _NEVER_NEGATIVE else "[-inf, inf]",
            name=p.name,
            annotation=_annotation(p.name, p.default),
        )
        for p in parameters
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }


def group_options(cls: type) -> dict[str, Option]:
    """The options that live in parameter groups, and so in checkpoints."""
    return {name: x for name, x in options_of(cls).items() if name not in RUN_OPTIONS}


def parse_for(cls: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """Clean names and values for `given`. Raises ValueError on any that `cls` cannot take."""
    return parse_options(options_of(cls), given, cls.__name__)


def _annotation(name: str, default: Any) -> Any:
    """A type for an undeclared option. An integer default often stands for a float."""
    if name in _NEVER_NEGATIVE and type(default) is int:
        return float
    if isinstance(default, tuple) and all(isinstance(x, float) for x in default):
        return typing.cast(Any, tuple)[(float,) * len(default)]
    return type(default) if type(default) in (bool, float, str) else Any
