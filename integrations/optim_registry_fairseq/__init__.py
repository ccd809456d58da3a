"""optim_registry in fairseq. Importing this, before or after fairseq, hooks it in."""

from importlib import import_module

from optim_registry_autoload import when_imported

from .python_311 import hashable_configs


def _install(*modules: str) -> None:
    for module in modules:
        import_module(module, __name__).install()


when_imported(
    "fairseq",
    lambda: _install(".safe_loading", ".optimizers", ".command_line", ".hydra_sources"),
    hashable_configs,
)
when_imported("fairseq.trainer", lambda: _install(".resuming", ".saving"))
