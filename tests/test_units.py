from tilerank.units import format_size


def test_formatting():
    assert [format_size(n) for n in (0, 1023, 1536, 2**29)] == [
        "0 B",
        "1023 B",
        "1.5 KiB",
        "512 MiB",
    ]
