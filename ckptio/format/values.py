"""Plain Python data as tagged JSON, with tensors left as named leaves."""

from base64 import b64decode, b64encode
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import date, datetime, timedelta
from itertools import repeat
from math import isfinite
from operator import is_
from pathlib import Path
from typing import Annotated, Any, NamedTuple, NoReturn

import msgspec
import numpy as np

from ckptio.errors import CheckpointError, CorruptError
from ckptio.format.names import escape

MAX_DEPTH = 100
_LEAF_TAGS = frozenset({"tensor", "buffer", "cuda", "ndarray"})

_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_FACTORIES: dict[str, Any] = {"": None} | {
    value_type.__name__: value_type for value_type in (dict, list, set, int, float, str)
}
_TAGS: dict[type, str] = {value_type: tag for tag, value_type in (_SEQUENCES | _MAPPINGS).items()}
_METADATA = ["metadata"]
"""In an `OrderedDict`, the key for what torch has noted on it: the versions of modules."""
TYPED = "typed"
"""The tag of a typed value: `[TYPED, kind, the name of its class, its contents, *extra]`. See typed.py."""


class TypedNotes(NamedTuple):
    """What the tree of a typed value says beside its contents."""

    kind: str
    class_name: str
    extra: list[str]
    """The attributes of a dataclass that are none of its fields."""


def contents_tree(tree: Any) -> Any:
    """The tree of a typed value's contents. Any other tree is returned as it is."""
    return tree[3] if type(tree) is list and len(tree) > 3 and tree[0] == TYPED else tree


class Tag(str):
    """The tag of a tensor, with what else its tree says of it."""

    strides: list[int] | None
    """If it did not lie row by row in memory. Its stored bytes do."""
    placements: list[int | str] | None
    """Those of a DTensor in an object's state: each is a sharded dimension, or torch's text for it."""
    trained: str | None
    """If it takes gradients, and is in an object's state: "parameter" for an `nn.Parameter`, or else "tensor"."""
    cuda: bool
    """Whether a buffer was on a GPU."""


def was_on_gpu(tag: str) -> bool:
    """Whether the tag's tensor was on an accelerator of any kind."""
    return tag == "cuda" or (isinstance(tag, Tag) and tag.cuda)


def leaf_tag(tree: Any) -> str | None:
    """The tag of a tree that stands for a tensor, or `None`. It is a `Tag` if the tree has notes."""
    if not (type(tree) is list and tree and type(tree[0]) is str and tree[0] in _LEAF_TAGS):
        return None
    if len(tree) == 1:
        return tree[0]
    try:
        notes = msgspec.convert(tree[1], _TagDetails)
    except msgspec.ValidationError as error:
        raise CorruptError(f"The stored notes on a tensor are malformed ({error}).") from None
    tag = Tag(tree[0])
    tag.strides = notes.strides
    tag.placements = notes.placements
    tag.trained = notes.trained
    tag.cuda = notes.cuda
    return tag


class _TagDetails(msgspec.Struct):
    """The notes after a tensor's tag, as they are validated. `Tag` says what they mean."""

    strides: list[Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]] | None = None
    placements: list[int | str] | None = None
    trained: str | None = None
    cuda: bool = False


def text(data: bytes | bytearray) -> str:
    """Bytes as base64."""
    return b64encode(data).decode()


def _is_unicode(value: str) -> bool:
    """Whether a string has no lone surrogate, which JSON could not hold."""
    return value.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in value)


def _are_plain_strings(values: Collection[Any]) -> bool:
    """Whether all are strings that JSON holds as they are."""
    return all(map(is_, map(type, values), repeat(str))) and _is_unicode("".join(values))


def child(name: str, key: Any, stored_key: Any) -> str:
    """The name of what a dict holds under `key`."""
    if type(stored_key) is str:
        return f"{name}/{escape(key)}"
    return f"{name}/#{escape(msgspec.json.encode(stored_key).decode())}"


class Encoder:
    """Turns a value into a tree for JSON. A subclass adds tensors through `other` and `array`."""

    def encode(self, value: Any, name: str, depth: int = 0) -> Any:
        """The tree of a value. `name` is its path, which names its tensors and appears in errors."""
        value_type = type(value)
        if value is None or value_type is bool:
            return value
        if value_type is int:
            return value if -(1 << 63) <= value < 1 << 63 else ["int", hex(value)]
        if value_type is float:
            return value if isfinite(value) else ["float", str(value)]
        if value_type is str:
            return value if _is_unicode(value) else ["str", text(value.encode(errors="surrogatepass"))]
        if depth >= MAX_DEPTH:
            self.refuse(name[:200], f"it is nested over {MAX_DEPTH} levels deep, or contains itself")
        if value_type in (dict, OrderedDict, Counter, defaultdict):
            return self._mapping(value, name, depth + 1)
        if value_type in (list, tuple, deque):
            head = ["deque", value.maxlen] if value_type is deque else [_TAGS[value_type]]
            if _are_plain_strings(value):
                return [*head, *value]
            return head + [
                self.encode(item, f"{name}/{index}", depth + 1) for index, item in enumerate(value)
            ]
        if value_type in (set, frozenset):
            # Sorted, so that equal sets are stored alike on ranks whose hash seeds differ.
            encoder = self.key_encoder()
            items = (encoder.encode(item, name, depth + 1) for item in value)
            return [_TAGS[value_type], *sorted(items, key=msgspec.json.encode)]
        return self.other(value, name, depth)

    def _mapping(self, value: Any, name: str, depth: int) -> Any:
        value_type = type(value)
        if value_type is dict and _are_plain_strings(value):
            return self.fields(value, name, depth)
        if value_type is defaultdict:
            factory = next((tag for tag, made in _FACTORIES.items() if made is value.default_factory), None)
            if factory is None:
                self.refuse(
                    name, "its default factory is code. Use a dict, or a built-in type as the factory"
                )
            tree: list[Any] = ["defaultdict", factory]
        else:
            tree = [_TAGS[value_type]]
        if value_type is OrderedDict and (metadata := self.get_metadata(value)) is not None:
            tree.append([_METADATA, Encoder().encode(dict(metadata), f"the metadata of {name}", depth)])
        key_encoder = self.key_encoder()
        for key, item in value.items():
            stored_key = key_encoder.encode(key, f"a key of {name}", depth)
            tree.append([stored_key, self.encode(item, child(name, key, stored_key), depth)])
        return tree

    def key_encoder(self) -> "Encoder":
        """The encoder for the keys of dicts and the items of sets, which can hold no tensor."""
        return Encoder()

    def fields(self, value: Mapping[str, Any], name: str, depth: int) -> dict[str, Any]:
        """The tree of a dict whose keys are all strings."""
        return {key: self.encode(item, f"{name}/{escape(key)}", depth) for key, item in value.items()}

    def other(self, value: Any, name: str, depth: int) -> Any:
        """The tree of anything that is no JSON scalar and no built-in container."""
        value_type = type(value)
        if value_type in (bytes, bytearray):
            return [value_type.__name__, text(value)]
        if value_type is np.ndarray or value_type is np.memmap:
            return self.array(value, name)
        if isinstance(value, np.generic):
            _, dtype, _, data = Encoder().array(np.asarray(value), name)
            return ["scalar", dtype, data]
        if value_type is complex:
            return ["complex", self.encode(value.real, name), self.encode(value.imag, name)]
        if value_type is range:
            return ["range", *(self.encode(end, name) for end in (value.start, value.stop, value.step))]
        if isinstance(value, Path):
            return ["path", self.encode(str(value), name)]
        if value_type in (datetime, date):
            return [value_type.__name__, value.isoformat()]
        if value_type is timedelta:
            return ["timedelta", value.days, value.seconds, value.microseconds]
        self.refuse(
            name,
            f"the type {value_type.__module__}.{value_type.__qualname__} is not plain data, and checkpoints "
            "hold no code. Store its contents as dicts, lists, numbers, strings or tensors, or make it an entry of "
            "`state` with state_dict() and load_state_dict(), or with a ckptio.StateHandler",
        )

    def array(self, value: np.ndarray[Any, Any], name: str) -> Any:
        """The tree of a NumPy array, stored in line."""
        if value.dtype.hasobject:
            self.refuse(name, "a NumPy array of objects holds code. Use a list, or a numeric dtype")
        # Another library's dtype, such as ml_dtypes' bfloat16, would come back as raw bytes.
        if value.dtype.isbuiltin == 2 or not value.dtype.itemsize:
            self.refuse(
                name, f"NumPy cannot describe its dtype {value.dtype}. Use a tensor, or another dtype"
            )
        dtype = Encoder().encode(np.lib.format.dtype_to_descr(value.dtype), name)
        return ["array", dtype, ["list", *value.shape], text(value.tobytes())]

    def get_metadata(self, ordered: OrderedDict[Any, Any]) -> Any:
        """What torch has noted on a state dict. Only a subclass that knows torch finds any."""
        return None

    def refuse(self, name: str, reason: str) -> NoReturn:
        raise CheckpointError(f"Cannot save {name!r}: {reason}.")


class Decoder:
    """The reverse of `Encoder`. `leaf` is given the name and the tag of each tensor, and returns it."""

    def __init__(self, leaf: Callable[[str, str], Any]) -> None:
        self.leaf = leaf

    def decode(self, tree: Any, name: str) -> Any:
        """The value of a stored tree. Raises `CorruptError` if the tree is malformed."""
        try:
            return self.node(tree, name, 0)
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, SyntaxError) as error:
            raise CorruptError(f"The stored value of {name!r} is malformed ({error!r}).") from error

    def set_metadata(self, ordered: OrderedDict[Any, Any], metadata: Any) -> None:
        """Give a state dict what torch had noted on it. Only a subclass that knows torch does."""

    def node(self, tree: Any, name: str, depth: int) -> Any:
        """The value of a subtree. `decode` turns its errors into `CorruptError`."""
        if type(tree) is not list and type(tree) is not dict:
            return tree
        if depth > MAX_DEPTH + 2:
            raise ValueError(f"nested over {MAX_DEPTH} levels deep")
        depth += 1
        if type(tree) is dict:
            return {key: self.node(item, f"{name}/{escape(key)}", depth) for key, item in tree.items()}
        if tag := leaf_tag(tree):
            return self.leaf(name, tag)
        tag = tree[0]
        if tag in _SEQUENCES:
            items = self._items(tree[1:], name, depth)
            if tag in ("set", "frozenset"):
                items = list(map(_as_key, items, tree[1:]))
            return _SEQUENCES[tag](items)
        if tag == "deque":
            return deque(self._items(tree[2:], name, depth), tree[1])
        if (metadata := metadata_of(tree)) is not None:
            ordered = OrderedDict(self._pairs(tree[2:], name, depth))
            self.set_metadata(ordered, self.node(metadata, name, depth))
            return ordered
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](self._pairs(tree[1:], name, depth))
        if tag == "defaultdict":
            return defaultdict(_FACTORIES[tree[1]], self._pairs(tree[2:], name, depth))
        if tag == "torch":
            return self.torch(tree[1], self.node(tree[2], name, depth))
        if tag == TYPED:
            _, kind, class_name, contents, *extra = tree
            return self.typed(TypedNotes(kind, class_name, extra), self.node(contents, name, depth), name)
        return _SIMPLE[tag](*(self.node(part, name, depth) for part in tree[1:]))

    def typed(self, notes: TypedNotes, contents: Any, name: str) -> Any:
        """A typed value from its contents. Without its class, those stand for it."""
        return contents

    def torch(self, type_name: str, parts: Any) -> Any:
        """A torch object from its parts. Without torch, its parts stand for it."""
        return {type_name: parts}

    def key(self, tree: Any, name: str, depth: int) -> Any:
        """A key of the dict `name`."""
        return _as_key(self.node(tree, f"{name}/#", depth), tree)

    def _items(self, trees: list[Any], name: str, depth: int) -> list[Any]:
        return [self.node(item, f"{name}/{index}", depth) for index, item in enumerate(trees)]

    def _pairs(self, pairs: list[Any], name: str, depth: int) -> dict[Any, Any]:
        decoded = {}
        for stored_key, item in pairs:
            key = stored_key if type(stored_key) is str else self.key(stored_key, name, depth)
            decoded[key] = self.node(item, child(name, key, stored_key), depth)
        return decoded


def _as_key(value: Any, tree: Any) -> Any:
    """A value that can be hashed: where a dict stands for a named tuple or a frozen dataclass, its values."""
    if type(value) is dict and type(tree) is list and tree[0] == TYPED:
        return tuple(map(_as_key, value.values(), contents_tree(tree).values()))
    if type(value) is tuple and tree[0] == "tuple":
        return tuple(map(_as_key, value, tree[1:]))
    return value


def _array(descr: Any, shape: list[int], data: str) -> np.ndarray[Any, Any]:
    dtype = np.lib.format.descr_to_dtype(descr)
    return np.frombuffer(bytearray(b64decode(data)), dtype).reshape(shape)  # Refuses a dtype with objects.


_SIMPLE: dict[str, Callable[..., Any]] = {
    "int": lambda digits: int(digits, 16),
    "float": float,
    "complex": complex,
    "range": range,
    "bytes": b64decode,
    "bytearray": lambda data: bytearray(b64decode(data)),
    "str": lambda data: b64decode(data).decode(errors="surrogatepass"),
    "path": Path,
    "datetime": datetime.fromisoformat,
    "date": date.fromisoformat,
    "timedelta": timedelta,
    "array": _array,
    "scalar": lambda descr, data: _array(descr, [], data)[()],
}


def members(tree: Any, name: str) -> Iterator[tuple[str, Any, Any]] | None:
    """For the tree of a dict or of a value with fields: each item's name, stored key and tree. Else `None`."""
    tree = contents_tree(tree)
    if type(tree) is dict:
        return ((f"{name}/{escape(key)}", key, item) for key, item in tree.items())
    if type(tree) is list and tree and tree[0] in ("dict", "ordered", "counter", "defaultdict"):
        pairs = tree[2:] if tree[0] == "defaultdict" else tree[1:]
        if not all(type(pair) is list and len(pair) == 2 for pair in pairs):
            raise CorruptError(f"The stored value of {name!r} is malformed.")
        return ((child(name, key, key), key, item) for key, item in pairs if key != _METADATA)
    return None


def metadata_of(tree: Any) -> dict[str, Any] | None:
    """The tree of a state dict's metadata, which is none of its members."""
    match tree:
        case ["ordered", [["metadata"], dict() as metadata], *_]:
            return metadata
    return None


def with_members(trees: list[Any], pairs: list[tuple[Any, Any]]) -> Any:
    """The tree of a dict with these stored keys and trees. It has the type of the first of `trees`."""
    like = trees[0]
    if contents_tree(like) is not like:
        return [*like[:3], with_members(list(map(contents_tree, trees)), pairs), *like[4:]]
    if metadata := {key: item for tree in trees[::-1] for key, item in (metadata_of(tree) or {}).items()}:
        head = ["ordered", [_METADATA, metadata]]
    elif type(like) is not dict:
        head = like[: 2 if like[0] == "defaultdict" else 1]
    elif all(type(key) is str for key, _ in pairs):
        return dict(pairs)
    else:
        head = ["dict"]
    return head + [list(pair) for pair in pairs]
