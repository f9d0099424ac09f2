"""Users' text in a picture: on one line, never a formula, and in fonts that have its characters."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from matplotlib import font_manager, rcParams
from matplotlib.ft2font import FT2Font

from tilerank.cluster.streams import warn


def lettered(texts: Sequence[str], length: int) -> tuple[list[str], dict[str, Any]]:
    """Return the texts shortened to `length`, and the properties to draw them with.

    Only the fonts that are needed join matplotlib's fallback list, since it keeps each one open.
    """
    shown, families = [_shortened(text, length) for text in texts], list(rcParams["font.family"])
    missing = _lacking(font_manager.findfont(font_manager.FontProperties()), set("".join(shown)))
    for font in font_manager.fontManager.ttflist:
        is_plain = (font.style, font.weight) == ("normal", 400) and "Last Resort" not in font.name
        if missing and is_plain and (left := _lacking(font.fname, missing)) != missing:
            missing, families = left, [*families, font.name]
    if missing:
        warn(
            f"No installed font has {', '.join(sorted(missing)[:5])}, so the picture gives such "
            "characters' codes. Install a font for them, and delete matplotlib's font cache.",
            stacklevel=2,
        )
        codes = {ord(character): ascii(character)[1:-1] for character in missing}
        shown = [_shortened(text.translate(codes), length) for text in shown]
    return shown, {"parse_math": False, "family": families}


def _lacking(path: str, characters: set[str]) -> set[str]:
    with suppress(OSError, RuntimeError):  # The font is gone, or FreeType cannot read it.
        font = FT2Font(path)
        return {character for character in characters if not font.get_char_index(ord(character))}
    return characters


def _shortened(text: str, length: int) -> str:
    """Cut the middle out of a long text, since names may differ at either end."""
    text = " ".join(text.split())
    return text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"
