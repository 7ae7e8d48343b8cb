import io
import os
import re
import termios

import pytest

from async_rlhf.tracking.display import Display
from async_rlhf.tracking.series import Series
from async_rlhf.tracking.text import duration, number

METRICS = {"reward": 0.5, "kl": 0.0123, "policy_loss": float("nan"), "timing/step_total": 30.0, "busy/actor+ref": 0.75}
HOSTILE = "[bold]x[/red] :smile: \x1b]0;title\x07\r\x9b"
HARMLESS = r"[bold]x[/red] :smile: \x1b]0;title\x07\r\x9b"


@pytest.fixture
def on_terminal(monkeypatch):
    """Runs a function on a real terminal's stream, and returns what it wrote without colours and movements."""
    monkeypatch.setenv("TERM", "xterm")

    def run(use, columns=100, encoding="utf-8"):
        ours, theirs = os.openpty()
        termios.tcsetwinsize(theirs, (24, columns))
        with open(theirs, "w", encoding=encoding) as stream, open(ours, "rb", buffering=0) as screen:
            use(stream)
            print("END", file=stream, flush=True)
            written = b""
            while b"END" not in written:
                written += screen.read(65536)
        assert written.rindex(b"\x1b[?25h") > written.rindex(b"\x1b[?25l")  # the cursor is back
        return re.sub(r"\x1b\[[?\d;]*[a-zA-Z]", "", written.decode())

    return run


def test_without_a_terminal_each_step_is_a_line(capfd, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    stream = io.StringIO()
    with Display(10, 6, stream) as display:
        display.update(6, METRICS)
        display.message(HOSTILE)
        display.update(10, {"eval_a\nb_pass1": 0.25, "timing/step_total": 0.25})
    assert stream.getvalue().splitlines() == [
        "step 6/10 | reward 0.5 | kl 0.0123 | 30.0 s | busy actor+ref 75% | 2 min 0 s left",
        HARMLESS,
        "step 10/10 | eval_a b_pass1 0.25 | 250 ms",
    ]
    assert capfd.readouterr() == ("", "")


def train(stream, total=10):
    with Display(total, 1, stream) as display:
        for step in range(1, 9):
            display.update(step, METRICS | {"reward": step / 10, f"eval_数{HOSTILE}": 1.0})
        display.message(HOSTILE + "数")


def test_a_terminal_gets_a_live_panel(on_terminal, capfd):
    screen = on_terminal(train)
    for part in ("step 8/10", "▁▂▃▄▅▆▇█", "0.8, from 0.1", "actor+ref", "75% busy", HARMLESS + "数"):
        assert part in screen
    assert "\x1b" not in screen and "\x07" not in screen
    assert capfd.readouterr() == ("", "")


def test_the_panel_fits_a_narrow_ascii_terminal_and_a_run_without_end(on_terminal):
    screen = on_terminal(lambda stream: train(stream, None), columns=44, encoding="ascii")
    assert "step 8" in screen and "\\u6570" in screen
    assert max(len(line) for line in screen.splitlines() if HARMLESS not in line) <= 44


def test_a_closed_pipe_does_not_end_the_run():
    read, write = os.pipe()
    os.close(read)
    with io.TextIOWrapper(open(write, "wb", buffering=0)) as stream:
        train(stream)


def test_a_series_stays_small_and_keeps_its_mean_and_extremes():
    series = Series(8)
    for step in range(1, 1001):
        series.add(step, -5000 if step == 333 else step)
    whole = series.whole
    assert len(series.stretches) <= 8
    assert (whole.first_step, whole.last_step, whole.count, whole.low, whole.high) == (1, 1000, 1000, -5000, 1000)
    assert series.total == pytest.approx(500500 - 333 - 5000)


def test_numbers_and_durations_are_short():
    values = (0.12345, -0.0, 5e-5, 999.9, 12345.6, 2e12)
    assert [number(x) for x in values] == ["0.123", "0", "5e-5", "1,000", "12,346", "2e12"]
    assert [duration(x) for x in (0.02, 59.99, 3725, 200000)] == ["20 ms", "1 min 0 s", "1 h 2 min", "2 d 7 h"]
