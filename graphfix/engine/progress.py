"""Tells a listener, such as the command line's spinner, what is being done."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str, float | None], None]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def step(text: str, done: float | None = None) -> None:
    """`done` is the share of the work that is over, where that is known."""
    listener = _listener.get()
    if listener is not None:
        listener(text, done)


@contextmanager
def sent_to(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
