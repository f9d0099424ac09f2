"""The HTML that notebooks show. It imports none of the objects that it describes."""
