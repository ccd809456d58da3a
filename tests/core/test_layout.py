"""Imports run one way. Read from the source, so those for types and in functions count too."""

import ast
import functools
import graphlib

import optim_registry
from optim_registry import hosts
from processes import ROOT

#: A module imports only from its own layer and from those listed before it.
LAYERS = [
    "optim_registry.sweeps.compiler",
    "optim_registry.sweeps.runtime",
    "optim_registry.sweeps.backends",
    "optim_registry.sweeps.planning",
    "optim_registry.sweeps",
    "optim_registry.options",
    "optim_registry.registry",
    "optim_registry.living",
    "optim_registry.checkpoints",
    "optim_registry.backward",
    "optim_registry.clipping",
    "optim_registry.step_hooks",
    "optim_registry.optimizer",
    "optim_registry.factory",
    "optim_registry.adafactor_schedule",
    "optim_registry.resuming",
    "optim_registry.rules",
    "optim_registry",
    "optim_registry.hosts",
    "optim_registry.cli",
    "optim_registry.testing",
]
#: These stand for their `__init__.py` alone, so that a new module beside it needs its own line.
FACADES = {"optim_registry", "optim_registry.sweeps"}
HOSTS = {"fairseq", "transformers", "accelerate", "deepspeed"}


def modules_in(folder, root):
    """The path of each module, by its dotted name."""
    paths = {".".join(x.relative_to(root).with_suffix("").parts): x for x in folder.rglob("*.py")}
    return {name.removesuffix(".__init__"): path for name, path in paths.items()}


CORE = modules_in(ROOT / "optim_registry", ROOT)
ADAPTERS = modules_in(ROOT / "integrations", ROOT / "integrations")
PATHS = CORE | ADAPTERS


@functools.cache
def nodes(module):
    """Its imports and attributes."""
    kinds = ast.Import, ast.ImportFrom, ast.Attribute
    return [x for x in ast.walk(ast.parse(PATHS[module].read_text())) if isinstance(x, kinds)]


def imported_names(module):
    """The full name of everything that a module imports, such as `optim_registry.hosts.apply`."""
    package = module.split(".")
    if PATHS[module].name != "__init__.py":
        package.pop()
    for node in nodes(module):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = package[: len(package) - node.level + 1] if node.level else []
            if node.module:
                source.append(node.module)
            yield from (".".join([*source, alias.name]) for alias in node.names)


def imported_modules(module):
    """The modules of this project that a module imports, or imports a name from."""
    found = {x if x in PATHS else x.rpartition(".")[0] for x in imported_names(module)}
    return found & PATHS.keys()


def layer(module):
    for number, name in enumerate(LAYERS):
        if module == name or (name not in FACADES and module.startswith(f"{name}.")):
            return number
    raise AssertionError(f"{module} is in no layer: add it to LAYERS")


def test_the_imports_are_read():
    assert "optim_registry.checkpoints.loading" in imported_modules("optim_registry.optimizer")
    assert "optim_registry.registry" in imported_modules("optim_registry.checkpoints.loading")
    assert "optim_registry.hosts" in imported_modules("optim_registry_accelerate")


def test_no_module_imports_from_a_later_layer():
    backwards = []
    for module in CORE:
        own = layer(module)
        backwards += [(module, other) for other in imported_modules(module) if layer(other) > own]
    assert backwards == []


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: imported_modules(module) for module in PATHS}
    order = graphlib.TopologicalSorter(graph).static_order()  # raises on a circle, and names it
    assert set(order) == PATHS.keys()


def test_the_core_imports_no_host():
    for module in CORE:
        assert not HOSTS & {name.partition(".")[0] for name in imported_names(module)}, module


def test_adapters_use_only_the_public_names_and_hosts():
    allowed = {"optim_registry", "optim_registry.hosts"}
    allowed |= {f"optim_registry.{name}" for name in optim_registry.__all__}
    allowed |= {f"optim_registry.hosts.{name}" for name in hosts.__all__}
    prefixes = {"optim_registry": "optim_registry", "hosts": "optim_registry.hosts"}
    for module in ADAPTERS:
        used = {x for x in imported_names(module) if x.partition(".")[0] == "optim_registry"}
        for node in nodes(module):
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in prefixes:
                used.add(f"{prefixes[node.value.id]}.{node.attr}")
        assert used - allowed == set(), module
