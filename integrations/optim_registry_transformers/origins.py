"""Where each value in a `TrainingArguments` came from: the user, a default or a checkpoint.

The notes are plain lists and dicts on the object, so they survive pickling and need none of our
classes to be read. They are replaced and never edited, because shallow copies share them.
"""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from . import fields
from .names import our_name

#: The fields that the user passed.
PASSED = "_optim_registry_passed"
#: The fields that hold their default, and came by a route that cannot tell if they were passed.
UNSURE = "_optim_registry_unsure"
#: For each field that `fill` has set: its value before that, and after.
FILLED = "_optim_registry_filled"
#: For each field that `show` has set: its entry in `FILLED` before that, if it had one.
SHOWN = "_optim_registry_shown"
#: The `optim` for which `fill` was last called.
FILLED_FOR = "_optim_registry_filled_for"
NOTES = (PASSED, UNSURE, FILLED, SHOWN, FILLED_FOR)
#: The rate and the decay from which the last run built its optimizer and its schedule. After an
#: override the fields show others, but a schedule's floor is still a fraction of this rate.
BUILT_WITH = "_optim_registry_built_with"


def present(args: Any) -> list[str]:
    """The fields of the recipe that this version of transformers has."""
    return [field for field in fields.RECIPE if field in args.__dataclass_fields__]


def _default(args: Any, field: str) -> Any:
    declared = args.__dataclass_fields__[field]
    if declared.default_factory is not dataclasses.MISSING:
        return declared.default_factory()
    parameter = inspect.signature(type(args).__init__).parameters.get(field)
    if parameter is None or parameter.default is parameter.empty:
        return declared.default
    return parameter.default  # a subclass may write its own constructor


def _holds_default(args: Any, field: str) -> bool:
    value, default = getattr(args, field), _default(args, field)
    return bool(value == default) or not (value or default)


def _nothing_filled() -> dict[str, Any]:
    return {FILLED: {}, SHOWN: {}, FILLED_FOR: None}


def note(args: Any, named: Collection[str]) -> None:
    """Start the notes of new arguments, for which the user named these fields."""
    # A subclass may compute a field from one of its own. The fields for evaluation are left out,
    # because the stock class derives them from each other.
    computed = [
        field
        for field in present(args)
        if field not in fields.EVALUATION and not _holds_default(args, field)
    ]
    chosen = [field for field in present(args) if field in named or field in computed]
    vars(args).update({PASSED: chosen, UNSURE: [], **_nothing_filled()})


def note_without_names(args: Any) -> None:
    """Start the notes from the values alone. A default may have been passed, but counts as not."""
    defaults = [field for field in present(args) if _holds_default(args, field)]
    others = [field for field in present(args) if field not in defaults]
    vars(args).update({PASSED: others, UNSURE: defaults, **_nothing_filled()})


def _notes(args: Any) -> Mapping[str, Any]:
    if PASSED not in vars(args):  # built before the adapter was loaded, or pickled without notes
        note_without_names(args)
    return _nothing_filled() | {name: vars(args)[name] for name in NOTES if name in vars(args)}


def inherit(args: Any, source: Any) -> None:
    """Give a copy the notes of its source."""
    vars(args).update(_notes(source))


def mark(args: Any, changed: Iterable[str], *, as_passed: bool) -> None:
    """Note that these fields have new values, which the user passed or which are defaults."""
    notes, changed = _notes(args), [field for field in changed if field in fields.RECIPE]
    others = [field for field in notes[PASSED] if field not in changed]
    vars(args)[PASSED] = others + changed if as_passed else others
    vars(args)[UNSURE] = [field for field in notes[UNSURE] if field not in changed]
    for name in (FILLED, SHOWN):
        vars(args)[name] = {field: x for field, x in notes[name].items() if field not in changed}


def passed(args: Any, field: str) -> bool:
    """Whether the user gave the field a value, even its default."""
    return field in _notes(args)[PASSED]


def unsure(args: Any, field: str) -> bool:
    """Whether the field counts as omitted only because its route cannot tell."""
    return field in _notes(args)[UNSURE]


def filled(args: Any, field: str) -> bool:
    """Whether the field's value comes from `fill`."""
    return field in _notes(args)[FILLED]


def fill(args: Any, values: Mapping[str, Any]) -> None:
    """Set fields without making them count as passed."""
    history = dict(_notes(args)[FILLED])
    for field, value in values.items():
        before = history[field][0] if field in history else getattr(args, field)
        history[field] = before, copy.deepcopy(value)
        vars(args)[field] = value
    vars(args).update({FILLED: history, FILLED_FOR: our_name(args.optim)})


def show(args: Any, values: Mapping[str, Any]) -> None:
    """`fill`, with values that describe the present optimizer, and must not reach the next."""
    notes = _notes(args)
    vars(args)[SHOWN] = {field: notes[FILLED].get(field) for field in values} | notes[SHOWN]
    fill(args, values)


def hide(args: Any, chosen: Collection[str] = fields.OPTIMIZER) -> None:
    """Undo `show` for these fields."""
    _undo(args, {field: x for field, x in _notes(args)[SHOWN].items() if field in chosen})


def follow_optim(args: Any) -> None:
    """If `optim` has changed, take back what was filled in for the old optimizer alone."""
    if vars(args).get(FILLED_FOR) in (None, our_name(args.optim)):
        return
    hide(args)
    _undo(args, dict.fromkeys(_notes(args)[FILLED].keys() & {*fields.ADAM, "optim_args"}))


def _undo(args: Any, earlier_entries: Mapping[str, Any]) -> None:
    """Give these fields back their earlier entries in `FILLED` or, for None, the user's values."""
    notes = _notes(args)
    history = dict(notes[FILLED])
    for field, earlier in earlier_entries.items():
        as_the_user_left_it, filled_with = history.pop(field)
        if getattr(args, field) != filled_with:  # a mapping that the user has edited in place
            continue
        if earlier is None:
            vars(args)[field] = as_the_user_left_it
        else:
            history[field], vars(args)[field] = earlier, copy.deepcopy(earlier[1])
    shown = {field: x for field, x in notes[SHOWN].items() if field not in earlier_entries}
    vars(args).update({FILLED: history, SHOWN: shown})


def as_given(args: Any) -> Any:
    """A copy of the arguments as the user left them, without what `fill` has set."""
    given = object.__new__(type(args))
    vars(given).update({**vars(args), **_notes(args), **_nothing_filled()})
    history = _notes(args)[FILLED]
    for field in present(args):
        value = getattr(args, field)
        if field in history and value == history[field][1]:
            vars(given)[field] = history[field][0]
        elif isinstance(value, dict) and (field in history or not _holds_default(args, field)):
            mark(given, [field], as_passed=True)  # edited in place, which no assignment shows
    return given
