"""Turn declared options into click's, and list them in groups under --help."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import click

from tokenmill.options import COMMON, GROUPS, Option, flag


class GroupedOption(click.Option):
    def __init__(self, *flags: str, group: str = COMMON, **details: Any) -> None:
        super().__init__(flags, **details)
        self.group = group


class GroupedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        entries: dict[str, list[tuple[str, str]]] = {group: [] for group in GROUPS}
        for parameter in self.get_params(ctx):
            entry = parameter.get_help_record(ctx)
            if entry and isinstance(parameter, click.Option):
                entries[getattr(parameter, "group", COMMON)].append(entry)
        for group, own in entries.items():
            if own:
                with formatter.section(group):
                    formatter.write_dl(own)


def click_options(declared: Mapping[str, Option]) -> list[click.Parameter]:
    return [_click_option(name, option) for name, option in declared.items()]


def _click_option(name: str, option: Option) -> GroupedOption:
    spelling = flag(name)
    details: dict[str, Any] = {}
    if option.kind is bool:
        details = {"is_flag": True, "default": None}
        if option.negatable:
            spelling += "/" + flag(f"no_{name}")
    elif isinstance(option.kind, tuple):
        details = {"type": click.Choice(option.kind)}
    elif option.kind in (int, float):
        details = {"type": option.kind}
    elif option.repeatable:  # click gives () for one that is absent
        details = {"multiple": True, "callback": lambda _context, _option, given: given or None}
    return GroupedOption(
        spelling, *option.aliases, name, group=option.group, help=option.help, **details
    )


def json_option() -> GroupedOption:
    return GroupedOption(
        "--json", "as_json", is_flag=True, help="Print one JSON object, and nothing else."
    )


def show(value: Mapping[str, Any], as_json: bool, lines: Iterable[str]) -> None:
    click.echo(json.dumps(value) if as_json else "\n".join(lines))
