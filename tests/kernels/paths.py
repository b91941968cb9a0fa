"""Running a function on each path: the definitions, and every instruction set at hand."""

import os
from contextlib import contextmanager
from unittest import mock

import jax
import numpy as np
import pytest

import pgmjax as pg
from pgmjax._kernels import library

needs_native = pytest.mark.skipif(
    not pg.kernel_info().native,
    reason=f"this process uses {pg.kernel_info()}",
)


@contextmanager
def using(name):
    """Programs that are compiled within this take that path."""
    with mock.patch.dict(os.environ, PGMJAX_KERNELS=name):
        library.forget()
        try:
            yield
        finally:
            library.forget()


def on_path(name, function):
    """`function`, compiled for that path, with NumPy results."""
    compiled = jax.jit(lambda *arguments: function(*arguments))

    def run(*arguments):
        with using(name):
            return jax.tree.map(np.asarray, compiled(*arguments))

    return run


def on_each_instruction_set(function):
    return {name: on_path(name, function) for name in library.supported()}
