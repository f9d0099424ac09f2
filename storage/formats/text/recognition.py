"""Which layout a text is in. Unless it shows another, it is a table."""

import re

from tilerank.storage.core.view import View
from tilerank.storage.formats.files.market import open_market
from tilerank.storage.formats.files.stream import Stream
from tilerank.storage.formats.opened import Opened
from tilerank.storage.formats.reading import Reading
from tilerank.storage.formats.text import biom, gct
from tilerank.storage.formats.text.non_tables import SvmlightError, TriangleError
from tilerank.storage.formats.text.source import TextSource
from tilerank.storage.formats.text.svmlight import Svmlight
from tilerank.storage.formats.text.triangle import Triangle


def open_text(stream: Stream, head: bytes, reading: Reading) -> Opened:
    if re.match(rb"(\xef\xbb\xbf)?\s*%%?MatrixMarket", head, re.I):
        return open_market(stream, reading)
    if biom.is_biom(stream, head):
        return Opened(View.of(biom.Biom(stream, reading)), 2, "BIOM 1, sparse")
    is_plain = reading == Reading(encoding=reading.encoding, flatten=reading.flatten)
    if is_plain and gct.HEADER.match(head):
        return gct.open_gct(stream, reading)
    if not (is_plain and re.search(r"\.(svm|svmlight|libsvm)(\.\w+)?$", str(stream), re.I)):
        try:
            return Opened(View.of(TextSource(stream, reading)), 2, "text")
        except (SvmlightError, TriangleError) as error:
            if not is_plain:
                raise
            if isinstance(error, TriangleError):
                return Opened(View.of(Triangle(stream, reading)), 2, "text, a triangle")
    return Opened(View.of(Svmlight(stream, reading)), 2, "svmlight, sparse")
