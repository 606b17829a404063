"""Notes and progress, on terminals and logs that work and that fail."""

import io
import os
import pty
import sys

import pytest

from isoshard.cli.terminal import Terminal


def report():
    terminal = Terminal()
    with terminal.progress(2) as show:
        show(1.0, 10, 0.1)
        terminal.note("step 1: held-out loss")
        show(0.5, 10, 0.1)
    terminal.note("done")


def test_a_note_takes_the_bars_line_and_the_bar_moves_below_it(monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: True
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", screen)
    report()
    above, below = screen.getvalue().split("step 1: held-out loss\n")
    assert above.endswith("\r\x1b[2K")  # This erases the line.
    assert "1/2" in below


@pytest.mark.parametrize("kind", ["terminal", "pipe", "full disk"])
def test_a_display_that_fails_raises_nothing_and_leaves_nothing_to_flush(monkeypatch, kind):
    if kind == "full disk":
        if not os.path.exists("/dev/full"):
            pytest.skip("there is no /dev/full")
        ours = os.open("/dev/full", os.O_WRONLY)
    else:
        theirs, ours = pty.openpty() if kind == "terminal" else os.pipe()
        os.close(theirs)
    with open(ours, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        report()
        assert os.path.samestat(os.fstat(ours), os.stat(os.devnull))
