"""Sphinx's settings, for `make docs`."""

import click
from docutils import nodes
from sphinx.util.docutils import SphinxDirective

import tilerank
from tilerank.cli.commands import tilerank as program

project = html_title = "tilerank"
release = tilerank.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
smartquotes = False
myst_heading_anchors = 3
default_role = "code"
add_module_names = False
autodoc_typehints = "none"
napoleon_use_param = napoleon_use_rtype = False
napoleon_use_ivar = True


class Commands(SphinxDirective):
    """A section for each command, with what its --help prints."""

    def run(self):
        return list(sections(program, None, "tilerank"))


def sections(command, parent, name):
    context = click.Context(command, parent, name, terminal_width=88)
    title, text = context.command_path, command.get_help(context)
    parts = nodes.title(text=title), nodes.literal_block(text=text, language="text")
    yield nodes.section("", *parts, ids=[nodes.make_id(title)])
    for each in getattr(command, "commands", {}).values():
        yield from sections(each, context, each.name)


def setup(app):
    app.add_directive("commands", Commands)
