import io
import re
import sys

from tilerank.cluster.progress import Progress


def work(show, done=0):
    with Progress(show).stage("multiply", 4e9, done, "FLOP") as advance:
        advance(1e9)


def test_a_log_gets_plain_lines_with_rate_and_time_left(capsys):
    work(True, done=2e9)
    out, err = capsys.readouterr()
    first, last = err.splitlines()
    assert not out
    assert first.startswith("multiply:  50%")
    assert re.fullmatch(r"multiply: 100% +[\d.]+\wFLOP/s, 00:00 elapsed, 00:00 left", last)


def test_a_terminal_gets_a_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    work(True)
    assert re.search(r"\rmultiply: 100%\|.+\| .+ left", sys.stderr.getvalue())


def test_quick_stages_are_silent_unless_asked_for(capsys):
    work(None)
    work(False)
    assert capsys.readouterr() == ("", "")
