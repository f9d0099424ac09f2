"""Help that gives an example, and lists commands and options under headings."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import click

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

READING, LIMITS, PLACES, MESSAGES = "Reading files", "Limits and devices", "Where it runs", "Output"
_SHARED = [READING, LIMITS, PLACES, MESSAGES]


class Option(click.Option):
    def __init__(self, *arguments: Any, heading: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.heading = heading


def option(heading: str, *names: str, **settings: Any) -> Decorator:
    """An option that is listed under a heading, after the command's own."""
    return click.option(*names, cls=Option, heading=heading, **settings)


def stacked(*decorators: Decorator) -> Decorator:
    """One decorator that does what these do if they are written above each other."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


class Command(click.Command):
    def __init__(self, *arguments: Any, example: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.example = f"tilerank {example}"

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Example"):
            formatter.write(f"  {self.example}\n")
        sections = defaultdict(list)
        for each in self.get_params(ctx):
            if record := isinstance(each, click.Option) and each.get_help_record(ctx):
                usual = MESSAGES if "--help" in each.opts else "Options"
                sections[getattr(each, "heading", usual)].append(record)
        for heading in sorted(sections, key=lambda h: _SHARED.index(h) if h in _SHARED else -1):
            with formatter.section(heading):
                formatter.write_dl(sections[heading], col_max=28)


def command(example: str) -> Callable[[Callable[..., None]], Command]:
    """`example` is a command line, without the program's name."""
    return click.command(cls=Command, example=example)


class Group(click.Group):
    def __init__(self, *arguments: Any, sections: dict[str, list[click.Command]], **more: Any):
        super().__init__(*arguments, **more)
        self.sections = sections
        for each in (each for commands in sections.values() for each in commands):
            self.add_command(each)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for heading, commands in self.sections.items():
            with formatter.section(heading):
                rows = [(f"{c.name:<{width}}", c.get_short_help_str(200)) for c in commands]
                formatter.write_dl(rows)
