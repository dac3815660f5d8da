"""Decorators that fit a test to the machine."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

__all__ = ["get_arch_major", "ignore_env", "test_filter"]

Function: TypeAlias = Callable[..., Any]

HOPPER = 9


def get_arch_major() -> int:
    """The major compute capability of the current GPU. Where there is none it is Hopper's, which the emulator runs."""
    return torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else HOPPER


def test_filter(condition: Callable[[], object]) -> Callable[[Function], Function]:
    """Decorates a function so that it runs only if `condition()` holds. Otherwise it prints that it was skipped."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def filtered(*args: Any, **kwargs: Any) -> Any:
            if condition():
                return function(*args, **kwargs)
            print(f"{function.__name__} was skipped, as its condition does not hold")
            return None

        return filtered

    return decorate


vars(test_filter)["__test__"] = False  # Otherwise pytest would collect it from each file that imports it.


def ignore_env(name: str, condition: Callable[[], object]) -> Callable[[Function], Function]:
    """Decorates a function so that, if `condition()` holds, it runs without the environment variable `name`."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def without_variable(*args: Any, **kwargs: Any) -> Any:
            removed = {name: os.environ.pop(name)} if condition() and name in os.environ else {}
            try:
                return function(*args, **kwargs)
            finally:
                os.environ.update(removed)

        return without_variable

    return decorate
