"""What a trial prints, on its way from worker.log to the user."""

import io
import tracemalloc

import pytest
from rich.console import Console

from trialog._cli import progress
from trialog._store.output import LONGEST_LINE, OutputTail


@pytest.fixture
def log(tmp_path):
    return tmp_path / "worker.log"


def append(log, data):
    with log.open("ab") as file:
        file.write(data)


@pytest.mark.parametrize("end", [b".", b"\r", b"\n"])
def test_memory_does_not_follow_the_length_of_a_line(log, end):
    tail = OutputTail(log)
    append(log, (b"x" * 99 + end) * 200_000)
    tracemalloc.start()
    try:
        shown = sum(lines.count("x") for lines in tail.new_lines(last=True))
        assert tracemalloc.get_traced_memory()[1] < 10 * LONGEST_LINE
    finally:
        tracemalloc.stop()
    assert shown == (99 if end == b"\r" else 99 * 200_000)


def test_a_line_that_arrives_in_parts_is_shown_whole_and_once(log):
    tail, line, shown = OutputTail(log), "é" * 100_000, []
    for part in (line.encode()[:99_999], line.encode()[99_999:], b"\nthe end"):
        append(log, part)
        shown += tail.new_lines()
    shown += [*tail.new_lines(last=True), *tail.new_lines(last=True)]
    assert shown == [f"{line}\n", "the end\n"]


def test_a_terminal_gets_the_last_redraw_and_a_long_line_in_short_rows(monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(progress, "console", lambda: Console(file=screen, soft_wrap=True))
    progress._print_above_bar(f"1%\r2%\r\n\n{'x' * 500_000}\nnext\n")
    redrawn, empty, *rows, last = screen.getvalue().splitlines()
    assert (redrawn, empty, "".join(rows), last) == ("2%", "", "x" * 500_000, "next")
    assert max(map(len, rows)) <= 2000
