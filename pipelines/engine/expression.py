"""What a lazy matrix stands for: a window of a source, or of an operation on such windows."""

import hashlib
from collections.abc import Mapping
from typing import TypeAlias

from tilerank.storage.core.node import Node, View, nodes, postorder
from tilerank.storage.core.source import Source
from tilerank.storage.fs.paths import Place

Expression: TypeAlias = View[Node]


def sources(*expressions: Expression) -> list[Source]:
    """The matrices that the user opened."""
    return [node for node in nodes(expressions, Source) if isinstance(node, Source)]


def paths(*expressions: Expression) -> list[Place]:
    return [path for source in sources(*expressions) for path in source.paths + source.made_from]


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def fingerprint(expression: Expression, known: Mapping[Node, str | None]) -> str | None:
    """Equal for two expressions only if they have the same value. None if that cannot be known.

    A node that is `known` by a name is not asked for its identity.
    """
    names: dict[Node, str | None] = {}

    def below(node: Node) -> list[Node]:
        return [] if node in known else [child.base for child in node.children]

    def described(view: Expression) -> tuple[object, ...]:
        return names[view.base], view.rows, view.cols, view.transposed

    for node in postorder([expression.base], below):
        own = known[node] if node in known else node.identity()
        if own is None:
            return None
        names[node] = own if node in known else digest(own, *map(described, node.children))
    return digest(described(expression))
