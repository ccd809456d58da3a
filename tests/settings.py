"""For each optimizer, options that put all of its parts to work."""

import optim_registry

_BUILT_IN = {
    "adagrad_clip": {"grad_clip": 0.1},
    "adagrad": {"lr_decay": 0.01},
    "adafactor": {"beta1": 0.5},
    "adamp": {"delta": 1.5},
    "sgdp": {"momentum": 0.9, "delta": 1.5},
    "auto_adam": {"ewma": 0.5},
    "adamw": {"eps": 1e-4},
    "stable_adamw": {"eps": 1e-4},
    "lion": {"betas": (0.8, 0.9)},
    "muon": {"momentum": 0.9, "adam_eps": 1e-4},
}
OPTIONS = {name: _BUILT_IN.get(name, {}) for name in optim_registry.names()}
HOST_NAMES = {name: (optim_registry.registry.aliases(name) or [name])[0] for name in OPTIONS}
#: For each optimizer, another value for one option.
CHANGED = {
    "adagrad_clip": {"grad_clip": 0.02},
    "adagrad": {"lr_decay": 0.5},
    "adafactor": {"beta1": 0.9},
    "adamp": {"delta": 0.01},
    "sgdp": {"momentum": 0.5},
    "auto_adam": {"ewma": 0.9},
    "adamw": {"eps": 0.01},
    "stable_adamw": {"eps": 0.01},
    "lion": {"betas": (0.5, 0.6)},
    "muon": {"momentum": 0.5},
}
