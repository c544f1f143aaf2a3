"""Printing. rich is loaded only for a terminal: elsewhere there is no colour and no progress display."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

Line = Sequence[tuple[str, str]]  # pieces of text, each with its rich style

_CONTROL = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def plain(text: str) -> Line:
    return [(text, "")]


def printable(text: str) -> str:
    """Source text must not drive the terminal, or start a line of its own in a log."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def show(lines: Iterable[Line], stream: TextIO) -> None:
    safe = [[(printable(text), style) for text, style in line] for line in lines]
    if not stream.isatty():
        stream.writelines("".join(text for text, _ in line) + "\n" for line in safe)
        stream.flush()
        return
    from rich.console import Console
    from rich.text import Text

    console = Console(file=stream, soft_wrap=True)
    for line in safe:
        console.print(Text.assemble(*line))


@contextmanager
def progress(first: str) -> Iterator[Callable[[str], None]]:
    """A spinner on standard error, and the function that changes its text."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        task = display.add_task(printable(first))
        yield lambda text: display.update(task, description=printable(text))


def show_markdown(text: str) -> None:
    if sys.stdout.isatty():
        from rich.console import Console
        from rich.markdown import Markdown

        Console().print(Markdown(text, code_theme="ansi_dark"))
    else:
        sys.stdout.write(text)
