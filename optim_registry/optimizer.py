"""The base of every optimizer. It keeps the groups and takes the step, and hands on the rest."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_leaves

from . import clipping, registry, step_hooks
from .backward import refusals
from .backward.driver import Driver
from .checkpoints import expecting, loading, ownership, pickles, record, saving, summary, unstepped
from .options import roles
from .options.constructor import arguments_by_name
from .options.declaration import ADDED_OPTIONS, Declared, group_options, parse_for
from .options.groups import Settings, weights_of
from .options.keys import check_keys
from .options.option import Option, option
from .options.request import Request
from .options.tensors import as_numbers
from .sweeps.compiler.tracing import StateDtype, Structure, trace
from .sweeps.planning.stepper import Group, Stepper
from .sweeps.runtime import flat

logger = logging.getLogger("optim_registry")

_Loss = TypeVar("_Loss")
_MAX_NORM = Option(None, "", range="(0, inf]", name="max_norm", annotation=float)


class Optimizer(Declared):
    """Subclass this, declare options with `option()`, and write `rule`.

    Attributes:
        request: The options that this run passed, which `resume` compares with a checkpoint's.
    """

    params: Iterable[Any]
    stochastic_rounding: bool = option(
        default=True,
        kw_only=True,
        help="Round 16-bit weights stochastically, so that small updates do not vanish.",
    )
    state_dtype: StateDtype = option(
        default="float32",
        kw_only=True,
        flag="state_dtype",
        help="How to store the state that is as large as the weights.",
    )
    fused: bool | None = option(
        default=None,
        kw_only=True,
        help="None picks the fastest back end, false plain torch; true raises if it cannot fuse.",
    )
    in_backward: bool = option(
        default=False,
        kw_only=True,
        help="Update weights during backward, and free their gradients. Not in fairseq.",
    )

    def __init__(self, params: Iterable[Any], *args: Any, **kwargs: Any) -> None:
        cls = type(self)
        passed = parse_for(cls, arguments_by_name(cls.__name__, cls.options, args, kwargs))
        self.fused = passed.pop("fused", None)
        self.in_backward = passed.pop("in_backward", False)
        self._driver = Driver(self)
        self._clipper = clipping.Clipper()
        self._roles_by_weight: Mapping[torch.Tensor, str] = {}
        self.request = Request(shared=as_numbers(passed))
        self._shapes = flat.Shapes()
        self._lock = threading.RLock()  # kernels share scratch, so threads must take turns
        self._drop_caches()
        defaults = {name: x.default for name, x in group_options(cls).items()}
        torch.optim.Optimizer.__init__(self, params, defaults | passed)
        self._check_in_backward()
        ownership.track(self)

    def _drop_caches(self) -> None:
        self._settings: list[Settings] = []
        self._stepper = Stepper(type(self).rule)
        self._backends: tuple[str, ...] = ()

    # What a subclass may override, besides `rule` and the checks that `Declared` has.

    def observe(self, model: torch.nn.Module) -> None:
        """Be told which model the weights belong to. `create` and the Trainer call this."""
        self.assign_roles(self.roles_in(model))

    def assign_roles(self, by_weight: Mapping[torch.Tensor, str]) -> None:
        """Give roles to the weights that have none, also in groups that are added later."""
        self._roles_by_weight = by_weight
        if self.has_roles():
            roles.assign(self, by_weight)

    @property
    def needs_model(self) -> bool:
        """Whether the options ask for more than gradients, and `observe` has not been called."""
        return False

    def after_change(self) -> None:
        """Called after a group is added, a state dict is loaded or options are overridden."""

    def before_update(self) -> None:
        """Called in each step, after the closure and before the rule."""

    @property
    def needs_all_gradients(self) -> bool:
        """Whether `before_update` may read gradients, which rules `in_backward` out."""
        return type(self).before_update is not Optimizer.before_update

    # Groups.

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, after checking its options and weights."""
        cls = type(self)
        if not isinstance(param_group, dict):
            raise TypeError(f"a parameter group must be a dict, not {type(param_group).__name__}")
        check_keys(cls, param_group, is_new=True)
        own = parse_for(cls, {x: param_group[x] for x in group_options(cls) if x in param_group})
        settings = Settings(cls, self.defaults | own)
        group = param_group | settings.to_hold(self.defaults | own)
        # torch checks the weights and makes them a list. The group joins only after our checks.
        super().add_param_group(group)
        self.param_groups.pop()
        weights = group["params"]
        if len(set(weights)) != len(weights):
            raise ValueError("a weight is listed twice in one group, and would be stepped twice")
        if any(weight.is_complex() for weight in weights):
            raise ValueError(f"{cls.__name__} does not support complex weights")
        if flat.marked(weights):
            self._check_elementwise(settings.structure)
        param_group.update(group)  # callers may keep the dict, as they can with torch
        self.param_groups.append(param_group)
        self._shapes.add(weights)
        self.request.add_group(own, self.defaults)
        name, rate, earlier = registry.name_of(cls), settings.values["lr"], self.param_groups[:-1]
        new = record.for_new_group(name, rate, self.request.shared, as_numbers(own), earlier)
        new.write(param_group)
        self.assign_roles(self._roles_by_weight)
        self._driver.take_over(weights)
        self.after_change()

    @property
    def elementwise(self) -> bool:
        """Whether, with the present options, flattening the weights would change nothing."""
        return all(self._is_elementwise(x.structure) for x in self._refresh())

    def _is_elementwise(self, options: Structure) -> bool:
        if self.has_roles():
            return False
        ndim = 2  # a rule is elementwise only if it is so for a matrix too
        program = trace(type(self).rule, options, ndim, roles.UNKNOWN, torch.float32)
        return program.elementwise and dict(options)["state_dtype"] != "int8"  # rows share a scale

    def _check_elementwise(self, options: Structure) -> None:
        if not self._is_elementwise(options):
            raise flat.refusal(type(self).__name__, dict(options)["state_dtype"])

    def _refresh(self) -> list[Group]:
        """Each group, checked, with whatever was written to it since the last time."""
        if len(self._settings) != len(self.param_groups):
            self._settings = [Settings(type(self), group) for group in self.param_groups]
        groups = []
        for number, group in enumerate(self.param_groups):
            settings = self._settings[number]
            settings.refresh(group)
            own_roles = self._roles_of(group, settings) if roles.KEY in group else ()
            groups.append(Group(group["params"], settings.values, settings.structure, own_roles))
        return groups

    def _roles_of(self, group: dict[str, Any], settings: Settings) -> Sequence[str]:
        try:
            return roles.of(group)
        except ValueError:
            if self._shapes.lost(group["params"]):  # ZeRO has put one flat shard in their place
                self._check_elementwise(settings.structure)
            raise

    # The step.

    #: torch applies this to each class's `step`.
    profile_hook_step: Any = staticmethod(step_hooks.wrap_when_needed)

    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:  # type: ignore[override]
        """Update every weight that has a gradient. Returns the closure's loss, if any."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with self._lock:
            self._update()
        return loss

    @torch._disable_dynamo  # type: ignore[attr-defined]
    def _update(self) -> None:
        groups = self._refresh()
        if not groups[0].options["lr"] and unstepped.is_request_for_state(self):
            unstepped.answer_request_for_state(self)
            return
        before = self.backends
        if self._driver.is_active:
            self._driver.finish(groups)
            self._backends = self._driver.backends
        else:
            self.before_update()
            scale = self._clipper.scale(weights_of(self)) if self._clipper.is_pending else None
            self._stepper.step(groups, self.state, self.fused, self._vet, scale=scale)
            self._clipper.drop()
            self._backends = self._stepper.backends
        if self.backends != before:
            name = registry.name_of(type(self))
            logger.info("%s steps on the %s back end", name, " and the ".join(self.backends))

    def _vet(self, number: int, weights: Sequence[torch.Tensor]) -> None:
        """Refuse flat shards and sparse gradients in a group, unless the rule can take them."""
        settings = self._settings[number]
        if self._shapes.lost(self.param_groups[number]["params"]):
            self._check_elementwise(settings.structure)
        for weight in weights:
            if weight.grad is not None and weight.grad.layout != torch.strided:
                self.check_sparse(settings.values)

    @property
    def backends(self) -> tuple[str, ...]:
        """The back ends that ran the last step: "numba", "triton" or "torch"."""
        return self._backends

    # Scaling all gradients.

    def clip_grad_norm(self, max_norm: float) -> torch.Tensor:
        """Have the next step clip the gradients to this global norm. Returns their norm before.

        This stands for `torch.nn.utils.clip_grad_norm_` over the optimizer's weights. It reads
        each gradient once and writes none, so `.grad` shows no change.
        """
        max_norm = _MAX_NORM.parse(max_norm)
        with self._lock:
            norm = self.grad_norm()
            self._multiply(clipping.factor_for(norm, max_norm))
        return norm

    @torch._disable_dynamo  # type: ignore[attr-defined]
    def grad_norm(self) -> torch.Tensor:
        """The norm of the gradients as the next step will use them, as a tensor."""
        self._check_whole_gradient()
        if any(self._shapes.lost(group["params"]) for group in self.param_groups):
            raise flat.partial_norm()
        with self._lock:
            may_reuse = self._stepper.can_use_squares(self._refresh())
            return self._clipper.norm(weights_of(self), self.fused, may_reuse)

    @torch._disable_dynamo  # type: ignore[attr-defined]
    def scale_grads(self, factor: torch.Tensor | float) -> None:
        """Have the next step multiply all gradients by `factor`, a number or a tensor of one."""
        self._check_whole_gradient()
        with self._lock:
            self._clipper.forget_squares()  # a GradScaler may have unscaled since the last norm
            self._multiply(factor)

    @torch._disable_dynamo  # type: ignore[attr-defined]
    def _multiply(self, factor: torch.Tensor | float) -> None:
        factor = (
            factor.detach().reshape(()).clone()
            if isinstance(factor, torch.Tensor)
            else float(factor)
        )
        self._clipper.multiply(weights_of(self), factor)
        if self.needs_all_gradients:
            self._clipper.apply_now(weights_of(self))

    def _check_whole_gradient(self) -> None:
        if self._driver.is_active:
            raise self._driver.explained(refusals.whole_gradient())

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, and any factor that waits to be applied to them."""
        self._clipper.drop()
        super().zero_grad(set_to_none)

    # Steps during backward.

    def accumulating(self) -> contextlib.AbstractContextManager[None]:
        """With `in_backward`, a backward pass within this block only adds to the gradients."""
        return self._driver.accumulating()

    def _check_in_backward(self) -> None:
        if self.in_backward and self.needs_all_gradients:
            raise refusals.needs_all_gradients(type(self).__name__)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """If true, a GradScaler sets `found_inf` on us and always calls `step`, which refuses.

        This is also the only sign of a scaler, whose unscaling raises no gradient's version.
        """
        self._clipper.forget_squares()
        return self.in_backward

    # Saving and loading.

    def share_memory(self) -> None:
        """Create all the state, in shared memory, for processes that update the same weights.

        Call this after a load, and after any change of which state there is or how it is stored.
        """
        with self._lock:
            unstepped.create_state(self)
            for value in tree_leaves(list(self.state.values())):
                if isinstance(value, torch.Tensor):
                    value.share_memory_()

    def state_dict(self) -> dict[str, Any]:
        """The state and options. A weight that has taken no step is given with its first state."""
        finish = functools.partial(saving.finish, is_template=expecting.is_expecting(self))
        # It runs before the user's own post-hooks.
        with self._lock, self.register_state_dict_post_hook(finish, prepend=True):
            saved = super().state_dict()
            expecting.make_template(self, saved)
        return saved

    def expect_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Call this just before torch.distributed.checkpoint loads the folder `path`.

        That reads only what the optimizer describes. So this drops the present state, takes on the
        saved options, and has the next `state_dict()` describe what was saved. It raises
        ValueError, and changes nothing, if the saved optimizer is not one that this continues.
        """
        saved = expecting.choose(self, summary.optimizers_in(Path(path)))
        with self._lock:
            expecting.expect(self, saved)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore state and options: the checkpoint wins. See `resume` for the other way.

        State is stored as `state_dtype` says, whatever the weights' dtype. A state dict that does
        not fit raises ValueError and changes nothing.
        """
        if not isinstance(state_dict, dict):
            loading.check_outline(state_dict)
        with self._lock, loading.hooks(self, self.request):
            super().load_state_dict(state_dict)
        self.assign_roles(self._roles_by_weight)
        self.after_change()

    def __getstate__(self) -> dict[str, Any]:
        # Plain data only: a pickle that named a private class would break when that class moves.
        plain = {"fused": self.fused, "request": vars(self.request), "_shapes": self._shapes.seen}
        return super().__getstate__() | plain | {"in_backward": self.in_backward}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = pickles.upgrade(state)
        if "request" in state:  # torch's `load_state_dict` calls this too, with only its own keys
            state = state | {
                "request": Request(**state["request"]),
                "_shapes": flat.Shapes(state["_shapes"]),
                "_lock": threading.RLock(),
                "in_backward": state.get("in_backward", False),
                "_driver": Driver(self),
                "_clipper": clipping.Clipper(),
                "_roles_by_weight": {},
            }
        super().__setstate__(state)
        del self.defaults["differentiable"]  # torch adds it, and would copy it into new groups
        for options in (self.defaults, *self.param_groups):
            options.update(ADDED_OPTIONS | options)  # a pickle may be older than they are
        self._drop_caches()
        if "request" in state:
            self._driver.take_over(weights_of(self))
        ownership.track(self)
