"""gymnasium's spaces in a form that can be saved, and their values to and from flat vectors in gymnasium's order."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple

from mbpo_tf.core.choices import Choices, is_choice
from mbpo_tf.core.errors import InputError

# JSON: {"parts": [[key or index, Structure], ...]}, or a leaf with a "shape". A one-hot leaf has "sizes" and "starts",
# a leaf of whole numbers "bounds", and an action's leaf its "dtype". The root may have a log's column "names".
Structure = dict[str, Any]
MOST_CHOICES = 1000


def leaves(space: Space) -> Iterator[Space]:
    if isinstance(space, Dict | Tuple):
        for part in space.spaces.values() if isinstance(space, Dict) else space.spaces:
            yield from leaves(part)
    else:
        yield space


def describe(space: Any, is_action: bool = False) -> Structure:
    if isinstance(space, Dict | Tuple):
        parts = space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces)
        return {"parts": [[key, describe(part, is_action)] for key, part in parts]}
    leaf: Structure = {"shape": list(space.shape or ())} | ({"dtype": str(space.dtype)} if is_action else {})
    if np.dtype(space.dtype).kind == "f":
        return leaf
    if isinstance(space, Discrete | MultiDiscrete):
        starts, sizes = space.start, space.n if isinstance(space, Discrete) else space.nvec
    elif not is_action:
        box = space if isinstance(space, Box) else Box(0, 1, space.shape)
        return leaf | {"bounds": np.array([box.low.ravel(), box.high.ravel()], float).tolist()}
    elif not isinstance(space, MultiBinary):
        starts, sizes = space.low.astype(int), space.high.astype(object) - space.low.astype(object) + 1
    else:
        starts, sizes = np.zeros(leaf["shape"], int), np.full(leaf["shape"], 2)
    return leaf | {"sizes": np.ravel(sizes).tolist(), "starts": np.ravel(starts).tolist()}


def action_columns(task: str, space: Space) -> tuple[np.ndarray, np.ndarray, Structure | None]:
    """The bounds, and the structure. A Box of floats needs none, since its bounds keep its shape."""
    bounds, choices = [], 0
    for leaf in leaves(space):
        if not isinstance(leaf, Box | Discrete | MultiDiscrete | MultiBinary):
            raise InputError(
                f"{task} has actions of the kind {type(leaf).__name__}. Wrap it to take a Box, Discrete, "
                "MultiDiscrete or MultiBinary, or a Tuple or Dict of those."
            )
        if sizes := describe(leaf, is_action=True).get("sizes"):
            if (choices := choices + sum(sizes)) > MOST_CHOICES:
                raise InputError(
                    f"{task}'s actions have over {MOST_CHOICES:,} choices, which is the limit. "
                    "Split them into a MultiDiscrete, or make them a Box of floats."
                )
            bounds.append(np.full((2, sum(sizes)), [[-1], [1]], np.float32))
            continue
        assert isinstance(leaf, Box)
        # Some tasks spell "unbounded" as the largest float.
        if not leaf.is_bounded() or max(abs(leaf.low).max(), abs(leaf.high).max()) > 1e30:
            raise InputError(f"{task} has unbounded actions. Give its action Box a finite low and high.")
        if isinstance(space, Box):
            return space.low, space.high, None
        bounds.append(np.stack([leaf.low.ravel(), leaf.high.ravel()]))
    low, high = np.hstack(bounds)
    return low, high, describe(space, is_action=True)


def columns_of(structure: Structure | None) -> Iterator[tuple[str, Structure, int, int]]:
    """Each leaf's path, the leaf, and the start and stop of its columns."""

    def walk(node: Structure, path: str) -> Iterator[tuple[str, Structure]]:
        for key, part in node.get("parts", ()):
            yield from walk(part, f"{path}/{key}" if path else str(key))
        if "parts" not in node:
            yield path, node

    stop = 0
    for path, leaf in walk(structure, "") if structure else ():
        start, stop = stop, stop + (sum(leaf["sizes"]) if "sizes" in leaf else math.prod(leaf["shape"]))
        yield path, leaf, start, stop


def names_of(structure: Structure) -> list[str]:
    return structure.get("names") or [
        path if stop - start == 1 else f"{path}[{index}]"
        for path, _, start, stop in columns_of(structure)
        for index in range(stop - start)
    ]


def one_hot_groups(structure: Structure | None) -> Choices:
    groups = []
    for _, leaf, start, _ in columns_of(structure):
        for size in leaf.get("sizes", ()):
            groups.append([start, start := start + size])
    return groups


def flatten(structure: Structure, value: Any, most_axes: int = 1) -> np.ndarray:
    """One value or a batch of them -> [..., size]. Discrete values become one-hot."""
    if "parts" in structure:
        return np.concatenate([flatten(part, value[key], most_axes) for key, part in structure["parts"]], axis=-1)
    array, shape = np.asarray(value, np.float64 if "sizes" in structure else np.float32), tuple(structure["shape"])
    batch_axes = array.ndim - len(shape)
    if not 0 <= batch_axes <= most_axes or array.shape[batch_axes:] != shape:
        raise ValueError(f"an array of shape {array.shape} where {shape} belongs")
    flat = array.reshape(*array.shape[:batch_axes], math.prod(shape))
    if "sizes" not in structure:
        return flat
    columns = zip(np.moveaxis(flat, -1, 0), structure["sizes"], structure["starts"], strict=True)
    one_hots = [column[..., None] == start + np.arange(size) for column, size, start in columns]
    return np.concatenate(one_hots, axis=-1, dtype=np.float32)


def unflatten(structure: Structure, flat: np.ndarray) -> Any:
    """[..., size] -> values of the space's own types, with the same leading axes. A single `Discrete` is an int."""
    values = []
    for _, leaf, start, stop in columns_of(structure):
        own = flat[..., start:stop]
        if "sizes" in leaf:
            own = np.stack([own[..., a:b].argmax(axis=-1) for a, b in one_hot_groups(leaf)], axis=-1) + leaf["starts"]
        own = (own.round() if "bounds" in leaf else own).reshape((*flat.shape[:-1], *leaf["shape"]))
        own = own.astype(leaf.get("dtype", int if "sizes" in leaf or "bounds" in leaf else np.float32))
        values.append(own.item() if "sizes" in leaf and not own.ndim else own)
    return nested(structure, values)


def as_stored(structure: Structure) -> Structure:
    """With a plain number for each choice, as in a dataset's file."""
    if "parts" in structure:
        return {"parts": [[key, as_stored(part)] for key, part in structure["parts"]]}
    return {"shape": structure["shape"]}


def is_side_by_side(value: Any, structure: Structure, most_axes: int) -> bool:
    """Whether it has the parts of a Tuple or Dict, or the axes of an array, along one axis, as a dataset does."""
    shapes = [tuple(leaf["shape"]) for _, leaf, *_ in columns_of(structure)]
    if not isinstance(value, np.ndarray) or value.shape[-1:] != (sum(map(math.prod, shapes)),):
        return False
    batch_axes = value.ndim - len(shapes[0])
    return "parts" in structure or batch_axes > most_axes or value.shape[batch_axes:] != shapes[0]


def to_one_hot(values: np.ndarray, structure: Structure | None) -> np.ndarray:
    return flatten(structure, unflatten(as_stored(structure), values)) if structure else values


def to_values(one_hot: np.ndarray, structure: Structure | None) -> np.ndarray:
    return flatten(as_stored(structure), unflatten(structure, one_hot)) if structure else one_hot


def is_discrete(structure: Structure | None) -> bool:
    return bool(structure) and all("sizes" in leaf for _, leaf, *_ in columns_of(structure))


def space_of(structure: Structure, low: np.ndarray, high: np.ndarray) -> Space:
    """An action space that takes the same values as the one that was described."""
    spaces: list[Space] = []
    for _, leaf, start, stop in columns_of(structure):
        shape, dtype = leaf["shape"], np.dtype(leaf["dtype"]).type
        if "sizes" not in leaf:
            spaces.append(Box(low[start:stop].reshape(shape), high[start:stop].reshape(shape), dtype=dtype))
        elif shape and dtype is np.int8 and set(leaf["sizes"]) == {2} and not any(leaf["starts"]):
            spaces.append(MultiBinary(shape if len(shape) > 1 else shape[0]))
        elif shape:
            sizes, starts = (np.reshape(leaf[name], shape) for name in ("sizes", "starts"))
            spaces.append(MultiDiscrete(sizes, dtype, start=starts))
        else:
            spaces.append(Discrete(leaf["sizes"][0], start=leaf["starts"][0]))
    return nested(structure, spaces, Tuple, lambda parts: Dict(list(parts.items())))


def nested(node: Structure, leaves: list[Any], as_tuple: Callable = tuple, as_dict: Callable = dict) -> Any:
    """It uses the list up."""
    if "parts" not in node:
        return leaves.pop(0)
    parts = {key: nested(part, leaves, as_tuple, as_dict) for key, part in node["parts"]}
    return as_tuple(parts.values()) if list(parts) == list(range(len(parts))) else as_dict(parts)


def flat_mask(mask: Any, structure: Structure, choices: Choices, size: int) -> np.ndarray:
    """bool [..., size], from one flag for each choice: flat, or nested as gymnasium's `sample(mask)` takes it."""

    def flags(node: Structure, value: Any) -> list[Any]:
        if "parts" in node and isinstance(value, Mapping | tuple):
            given = value if isinstance(value, Mapping) else dict(enumerate(value))
            if unknown := given.keys() - dict(node["parts"]).keys():
                raise ValueError(f"the actions have no part {unknown.pop()!r}")
            return [each for key, part in node["parts"] for each in flags(part, given.get(key))]
        if value is None:
            return [np.ones(sum(node.get("sizes", ())))] if "parts" not in node else flags(node, {})
        if isinstance(value, tuple) and (isinstance(value[0], tuple) or np.ndim(value[0])):
            return [each for part in value for each in flags(node, part)]
        return [value]

    columns = is_choice(choices, size)
    try:
        given = np.concatenate([each for each in flags(structure, mask) if np.size(each)], axis=-1)
        if given.shape[-1] != columns.sum():
            raise ValueError(f"it has {given.shape[-1]} flags")
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The action_mask does not fit the task ({error}). Give one flag for each of its {columns.sum()} choices."
        ) from None
    allowed = np.ones((*given.shape[:-1], size), bool)
    allowed[..., columns] = given != 0
    for start, stop in choices:  # a last state may allow nothing
        allowed[..., start:stop] |= ~allowed[..., start:stop].any(axis=-1, keepdims=True)
    return allowed
