"""What `in_backward` cannot do exactly. Each error names the cure."""

from __future__ import annotations

_PER_TENSOR = "adagrad_clip, adafactor and stable_adamw clip each tensor by itself"


def _refusal(problem: str, cure: str) -> RuntimeError:
    return RuntimeError(f"in_backward=True {problem}. {cure}, or set in_backward=False.")


def too_late(refusal: RuntimeError, updated: int) -> RuntimeError:
    """What the loop does after backward has shown only once weights were updated."""
    return RuntimeError(
        f"{refusal} The backward pass has already updated {updated} of the weight tensors and "
        "their state. To undo that, load your last checkpoint."
    )


def global_clip(max_grad_norm: float) -> RuntimeError:
    """A host is set to clip the whole gradient."""
    return _refusal(
        f"never holds the whole gradient, so it cannot clip that to {max_grad_norm}",
        f"Set max_grad_norm=0 ({_PER_TENSOR})",
    )


def whole_gradient() -> RuntimeError:
    """The optimizer was asked for the global norm, or to scale all gradients."""
    return _refusal(
        "never holds the whole gradient, so it cannot measure, clip or scale that",
        f"Remove that call (in a host, set max_grad_norm=0: {_PER_TENSOR})",
    )


def changed_gradients() -> RuntimeError:
    """Something wrote to the gradients after the backward pass."""
    return _refusal(
        "uses each gradient during backward, but gradients were changed or cleared between "
        "backward and step(), as by clip_grad_norm_, a GradScaler or an all-reduce",
        f"Remove that call (for a global clip, max_grad_norm=0: {_PER_TENSOR})",
    )


def changed_groups() -> RuntimeError:
    """An option or a group changed after the backward pass had begun."""
    return _refusal(
        "reads the parameter groups during backward, but they changed between backward and step()",
        "Set the learning rate and other options before backward or after step()",
    )


def scaler() -> RuntimeError:
    """The loss is scaled."""
    return _refusal(
        "cannot work with a GradScaler (fp16), which must see every gradient before any update",
        "Train in bfloat16, which needs no scaler",
    )


def averaged_later(by: str) -> RuntimeError:
    """Gradients are exchanged between ranks only after autograd has reported them."""
    return _refusal(
        f"cannot work with {by}: a gradient would be used before the ranks have averaged it",
        "Use FSDP2 (torch.distributed.fsdp.fully_shard, or fsdp_version=2)",
    )


def second_backward() -> RuntimeError:
    """A backward pass follows one that was to be the last of its step."""
    return _refusal(
        "got a second backward pass before step()",
        "Call step() after each pass, even one that failed, run those that only accumulate within "
        "`with optimizer.accumulating():` (optim_registry_accelerate.prepare does that for "
        "accelerator.accumulate)",
    )


def second_gradient(position: int) -> RuntimeError:
    """More of a gradient arrives after the weight's update."""
    return _refusal(
        f"has updated weight {position}, which now gets a further gradient in the same pass, as "
        "from several reentrant checkpoints or FSDP2 calls",
        "Checkpoint with use_reentrant=False, shard a module that runs twice only with its parent",
    )


def needs_all_gradients(name: str) -> RuntimeError:
    """The optimizer looks at every gradient before its rule runs."""
    return _refusal(
        f"never holds the whole gradient, but {name} with these options reads it before each step",
        'Choose options that do not (for AutoAdam, variance="steps")',
    )
