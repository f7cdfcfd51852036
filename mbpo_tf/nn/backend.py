"""TensorFlow, Keras and TensorFlow Probability, loaded without their start-up noise. Import them from here."""

import os
import re
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np

from mbpo_tf.core.errors import InputError


@contextmanager
def silenced() -> Iterator[None]:
    """Hold back what native code writes to stderr, and show it only on a failure."""
    if threading.current_thread() is not threading.main_thread():  # two threads would each restore the other's
        yield
        return
    sys.stderr.flush()
    stderr = os.dup(2)
    with tempfile.TemporaryFile() as held, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception:
            held.seek(0)
            os.write(stderr, held.read())
            raise
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
if "keras" not in sys.modules:
    os.environ["KERAS_BACKEND"] = "tensorflow"

with silenced():
    import keras
    import tensorflow as tf

if keras.backend.backend() != "tensorflow":
    raise InputError(f"Keras is already running on {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow.")

__all__ = [
    "Tensor",
    "compiled",
    "compiling",
    "in_blocks",
    "is_compiling",
    "keras",
    "silenced",
    "tf",
    "use_device",
    "use_threads",
]

Tensor = Any
# Large enough to hide the cost of a call, small enough that little of the last block is padding.
BLOCK_SIZE = 512
_JIT = ContextVar("jit", default=True)


@contextmanager
def compiling(jit: bool) -> Iterator[None]:
    """Whether the `compiled` functions that are made inside this block use XLA, or run eagerly. They keep to it."""
    token = _JIT.set(jit)
    try:
        yield
    finally:
        _JIT.reset(token)


def is_compiling() -> bool:
    return _JIT.get()


def compiled(function: Callable[..., Tensor], jit: bool = False) -> Callable[..., np.ndarray]:
    """`function` under XLA, from arrays to an array. It compiles once: a call with other shapes is an error.

    Inside `compiling(False)` it stays eager, unless `jit` insists.
    """
    traced = None if jit or is_compiling() else function

    def call(*arrays: np.ndarray | np.generic | None) -> np.ndarray:
        nonlocal traced
        tensors = [None if array is None else tf.constant(array) for array in arrays]
        if traced is None:
            traced = tf.function(function, jit_compile=True, autograph=False).get_concrete_function(*tensors)
            with silenced():
                return traced(*tensors).numpy()
        return traced(*tensors).numpy()

    return call


def in_blocks(function: Callable[[np.ndarray], np.ndarray], inputs: np.ndarray) -> np.ndarray:
    """Apply a compiled function [BLOCK_SIZE, in] -> [..., BLOCK_SIZE, out] to any number of inputs [N, in]."""
    results = []
    for start in range(0, max(len(inputs), 1), BLOCK_SIZE):
        part = inputs[start : start + BLOCK_SIZE]
        block = np.zeros((BLOCK_SIZE, inputs.shape[1]), np.float32)
        block[: len(part)] = part
        results.append(function(block)[..., : len(part), :])
    return np.concatenate(results, axis=-2)


def use_device(name: str) -> str:
    """Ask for `auto`, `cpu`, `gpu` or `gpu:N`, which TensorFlow fixes at its first operation.

    Returns the device in force, as `cpu` or `gpu:N`. `auto` is the first GPU if there is one.
    """
    if not re.fullmatch(r"auto|cpu|gpu(:[0-9]{1,4})?", name):
        raise InputError(f"device={name} is not a device. Give auto, cpu, gpu, or a numbered one such as gpu:1.")
    with silenced():
        gpus = tf.config.list_physical_devices("GPU")
    index = int(name.partition(":")[2] or 0)
    if name.startswith("gpu") and index >= len(gpus):
        if gpus:
            raise InputError(f"device={name} does not exist: TensorFlow sees gpu:0 to gpu:{len(gpus) - 1}. Name one.")
        raise InputError(
            f"device={name} needs a GPU, and TensorFlow sees none. Set device=cpu, or check the driver, "
            "CUDA_VISIBLE_DEVICES and that tensorflow[and-cuda] is installed."
        )
    chosen = [] if name == "cpu" else gpus[index : index + 1]
    with suppress(RuntimeError):  # TensorFlow has started, and keeps the devices that it has
        tf.config.set_visible_devices(chosen, "GPU")
        for gpu in chosen:
            tf.config.experimental.set_memory_growth(gpu, True)  # or one run would take all of its memory
    visible = tf.config.get_visible_devices("GPU")
    return f"gpu:{gpus.index(visible[0])}" if visible else "cpu"


def use_threads(threads: int) -> int:
    """Ask for a thread count, which TensorFlow fixes at its first operation. Returns the count in force."""
    try:
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        tf.config.threading.set_inter_op_parallelism_threads(1)
    except RuntimeError:
        return int(tf.config.threading.get_intra_op_parallelism_threads()) or os.cpu_count() or 1
    return threads
