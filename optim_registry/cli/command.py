"""The `optim-registry` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .. import registry
from ..checkpoints import summary
from . import doctor, output, reference


def _list() -> list[dict[str, Any]]:
    return [
        {key: x[key] for key in ("name", "aliases", "class")} | {"summary": x["doc"].split("\n")[0]}
        for x in map(reference.describe, registry.names())
    ]


def _list_lines(entries: list[dict[str, Any]]) -> Iterator[str]:
    names = [", ".join([x["name"], *x["aliases"]]) for x in entries]
    for name, entry in zip(names, entries, strict=True):
        yield f"{name:{max(map(len, names))}}  {entry['summary']}"


def _show_lines(entry: dict[str, Any]) -> Iterator[str]:
    in_hosts = (entry["aliases"] or [entry["name"]])[0]
    yield f"{entry['name']} ({entry['class']})\n\n{entry['doc']}\n"
    yield f'fairseq: --optimizer {in_hosts}    Trainer: optim="{in_hosts}"'
    for x in entry["options"]:
        yield f"\n{x['name']} = {reference.default_text(entry, x)}: {x['accepts']}\n    {x['help']}"
        yield f"    fairseq: {x['fairseq']}    Trainer: {x['trainer']}"


def _inspect_lines(entries: list[dict[str, Any]]) -> Iterator[str]:
    for entry in entries:
        where = f" at {entry['where']}" if entry["where"] else ""
        yield output.one_line(f"{entry['file']}{where}: {entry['optimizer']}")
        sizes = [f"{size:,} in {dtype}" for dtype, size in entry["state_bytes_by_dtype"].items()]
        shares = f" ({', '.join(sizes)})" if sizes else ""
        yield f"  step {entry['step']}, {entry['state_bytes']:,} bytes of state{shares}"
        for i, group in enumerate(entry["groups"]):
            options = ", ".join(f"{key}={x!r}" for key, x in group.items())
            yield output.one_line(f"  group {i}: {options}")


def _doctor_lines(report: dict[str, Any]) -> Iterator[str]:
    yield ", ".join(f"{name} {x}" for name, x in report["versions"].items() if x)
    labels = {"backends": "back end", "caches": "disk cache", "hosts": "host", "plugins": "plugin"}
    for section, label in labels.items():
        for name, x in report[section].items():
            if x["ok"]:
                yield f"{label} {name}: ok"
            else:
                yield f"{label} {name}: {x['problem']}\n    cure: {x['cure']}"


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand, and return the exit status."""
    parser = argparse.ArgumentParser(prog="optim-registry", description="Optimizers by name.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, meaning: str, gather: Any, lines: Any) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=meaning, description=meaning)
        command.add_argument("--json", action="store_true", help="print JSON")
        command.set_defaults(gather=gather, lines=lines)
        return command

    add("list", "the registered optimizers", lambda _: _list(), _list_lines)
    show = add("show", "one optimizer's options", lambda x: reference.describe(x.name), _show_lines)
    show.add_argument("name")
    add(
        "inspect",
        "the optimizer in a checkpoint",
        lambda x: summary.describe(x.checkpoint),
        _inspect_lines,
    ).add_argument("checkpoint", type=Path, help="a file or a folder")
    add("doctor", "what works here, and cures", lambda _: doctor.examine(), _doctor_lines)

    args = parser.parse_args(argv)
    try:
        result = args.gather(args)
    except ValueError as error:
        print(output.one_line(f"optim-registry: {error}"), file=sys.stderr)
        return 1
    if args.json:
        print(output.as_json(result))
    else:
        print("\n".join(args.lines(result)))
    return 0
