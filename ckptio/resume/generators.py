"""Read, set and reseed the random generators of Python, NumPy and torch.

A state is plain data that compares with `==` and is never changed in place.
"""

import _random
import ctypes
import random
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

_TWISTER = struct.Struct("<625I")  # The Mersenne Twister's 624 words, and its index.


def kind_of(value: object) -> str | None:
    """The name under which a generator's state is stored, or None for any other object."""
    if isinstance(value, torch.Generator):
        return "torch" if value.device.type == "cpu" else None
    if isinstance(value, random.Random):
        return None if isinstance(value, random.SystemRandom) else "python"
    if isinstance(value, np.random.RandomState):
        return "numpy"
    return "numpy.Generator" if isinstance(value, np.random.Generator) else None


def _freeze(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _freeze(item) for key, item in value.items()}
    return (value.dtype.str, value.tobytes()) if isinstance(value, np.ndarray) else value


def _thaw(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _thaw(item) for key, item in value.items()}
    return np.frombuffer(value[1], value[0]) if isinstance(value, tuple) else value


def as_tensor(state: bytes) -> torch.Tensor:
    """A torch generator's state, in the form that torch takes."""
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        _, words, gauss = generator.getstate()
        return _TWISTER.pack(*words), gauss
    if isinstance(generator, np.random.RandomState):
        return _freeze(generator.get_state(legacy=False))
    return _freeze(generator.bit_generator.state)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(as_tensor(state))
    elif isinstance(generator, random.Random):
        generator.setstate((3, _TWISTER.unpack(state[0]), state[1]))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(_thaw(state))
    else:
        generator.bit_generator.state = _thaw(state)


def build(kind: str, state: Any, seed: int = 0) -> Any:
    """A new generator of the sort that `state` came from, seeded with `seed`."""
    if kind == "torch":
        return torch.Generator().manual_seed(seed)
    if kind == "python":
        return random.Random(seed)
    bits = {cls.__name__: cls for cls in np.random.BitGenerator.__subclasses__()}[state["bit_generator"]]
    return (np.random.RandomState if kind == "numpy" else np.random.Generator)(bits(seed))


def derive_seed(*parts: object) -> int:
    """A seed that depends on all the parts, and on nothing else."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 2


def derive_state(kind: str, state: Any, *parts: object) -> Any:
    """The state of a new stream that is independent of the one it is derived from."""
    return get_state(build(kind, state, derive_seed(state, *parts)))


class _Watched:
    """A global generator that is slow to read, and is therefore read only when its memory has changed.

    Loaders look at the global generators around every batch. NumPy takes 80 microseconds to give its state,
    and comparing its memory takes one. The memory is never interpreted or written.
    """

    def __init__(self, generator: Any, memory: Callable[[], object]) -> None:
        self._generator, self._memory = generator, memory
        self._seen: object = None
        self._state: Any = None

    def get(self) -> Any:
        memory = self._memory()
        if memory is None or memory != self._seen:
            self._remember(get_state(self._generator), memory)
        return self._state

    def set(self, state: Any) -> None:
        if isinstance(state, dict) and state["bit_generator"] != type(np.random.get_bit_generator()).__name__:
            np.random.set_bit_generator(build("numpy.Generator", state).bit_generator)
        set_state(self._generator, state)
        self._remember(state, self._memory())

    def _remember(self, state: Any, memory: object) -> None:
        # NumPy keeps a spare normal variate outside the memory that is compared.
        spare = isinstance(state, dict) and state["has_gauss"]
        self._state, self._seen = state, None if spare else memory


_PYTHON: Any = random.random.__self__  # type: ignore[attr-defined]
_NUMPY: Any = np.random.random.__self__  # type: ignore[attr-defined]
_PYTHON_MEMORY = (ctypes.c_char * _TWISTER.size).from_address(id(_PYTHON) + object.__basicsize__)
assert _random.Random.__basicsize__ >= object.__basicsize__ + _TWISTER.size
_NUMPY_BITS: Any = _NUMPY._bit_generator
_NUMPY_MEMORY = (
    (ctypes.c_char * _TWISTER.size).from_address(_NUMPY_BITS.ctypes.state_address)
    if isinstance(_NUMPY_BITS, np.random.MT19937)
    else None
)


def _numpy_memory() -> bytes | None:
    return _NUMPY_MEMORY.raw if _NUMPY_MEMORY and _NUMPY._bit_generator is _NUMPY_BITS else None


_GLOBALS = {
    "python": _Watched(_PYTHON, lambda: (_PYTHON_MEMORY.raw, _PYTHON.gauss_next)),
    "numpy": _Watched(_NUMPY, _numpy_memory),
    "torch": _Watched(torch.default_generator, lambda: None),
}


def is_global(generator: object) -> bool:
    return generator is _PYTHON or generator is _NUMPY or generator is torch.default_generator


def get_globals() -> dict[str, Any]:
    """The states of this process's three global CPU generators, by kind."""
    return {kind: generator.get() for kind, generator in _GLOBALS.items()}


def set_globals(states: Mapping[str, Any]) -> None:
    """Set those of the global CPU generators that `states` names."""
    for kind, generator in _GLOBALS.items():
        if kind in states:
            generator.set(states[kind])


def changed(states: Mapping[Any, Any], before: Mapping[Any, Any]) -> dict[Any, Any]:
    """Those of `states` that are not as they were before."""
    return {key: state for key, state in states.items() if state != before.get(key)}
