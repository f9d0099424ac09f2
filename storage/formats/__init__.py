"""Files in other formats: recognising, opening and writing them."""
