"""optim_registry in the Trainer. Importing this, before or after transformers, hooks it in."""

from importlib import import_module

from optim_registry_autoload import when_imported

when_imported("transformers.training_args", lambda: import_module(".arguments", __name__).install())
when_imported("transformers.trainer", lambda: import_module(".trainer", __name__).install())
