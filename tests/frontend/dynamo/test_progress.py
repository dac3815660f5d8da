"""The line that a long compile shows on a terminal."""

import io
import sys
import threading

import pytest
import torch

from fusion.runtime import Builds, progress


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal
        self.shows_kernels = threading.Event()

    def write(self, text):
        if "1 kernels built" in text:
            self.shows_kernels.set()
        return super().write(text)


def compile_with(stream, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream)
    torch.compile(lambda x: x.acosh() * 5.4321, backend="fusion", options={"backend": "emulator"})(torch.ones(3))
    return stream.getvalue()


def test_a_long_compile_counts_its_kernels_and_then_clears_the_line(monkeypatch):
    terminal, finish = Stream(is_terminal=True), Builds.wait

    def finish_once_shown(*arguments):
        terminal.shows_kernels.wait(60)
        finish(*arguments)

    monkeypatch.setattr(Builds, "wait", finish_once_shown)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    shown = compile_with(terminal, monkeypatch)
    assert "fusion: " in shown and " of 1 kernels built (" in shown
    assert "\n" not in shown and shown.endswith("\r\x1b[K")


@pytest.mark.parametrize(("is_terminal", "quiet_seconds"), [(False, 0), (True, 3600)])
def test_nothing_shows_in_a_file_or_for_a_short_compile(monkeypatch, is_terminal, quiet_seconds):
    monkeypatch.setattr(progress, "QUIET_SECONDS", quiet_seconds)
    assert compile_with(Stream(is_terminal), monkeypatch) == ""
