"""Embeddings that a request brings itself: safetensors, or .npy without pickle."""

import io
from typing import Annotated

import msgspec
import numpy as np
import safetensors

from sgl_mm.errors import RequestError

_Positive = Annotated[int, msgspec.Meta(ge=1)]
_FLOATS = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}


def decode_embeddings(data: bytes, width: int) -> tuple[np.ndarray, tuple[int, int] | None]:
    """Float32 of [rows, width], and the metadata's `grid`."""
    is_npy = data.startswith(b"\x93NUMPY")
    try:
        array = np.load(io.BytesIO(data), allow_pickle=False) if is_npy else _from_safetensors(data)
    except RequestError:
        raise
    except Exception as error:  # both readers raise many kinds on bad data
        raise RequestError(f"the data is neither safetensors nor .npy without pickle: {error}") from None
    if array.dtype.kind != "f":
        raise RequestError(f"the embeddings must be floating point, not {array.dtype}")
    if array.ndim != 2 or array.shape[1] != width or not len(array):
        raise RequestError(f"the embeddings must have the shape [rows, {width}], not {list(array.shape)}")
    with np.errstate(over="ignore"):
        array = np.ascontiguousarray(array, np.float32)
    if not np.isfinite(array).all():
        raise RequestError("the embeddings are not all finite")
    return array, None if is_npy else _read_grid(data)


def _read_grid(data: bytes) -> tuple[int, int] | None:
    header = msgspec.json.decode(data[8 : 8 + int.from_bytes(data[:8], "little")])
    text = (header.get("__metadata__") or {}).get("grid")
    try:
        return None if text is None else msgspec.json.decode(text, type=tuple[_Positive, _Positive])
    except ValueError:
        raise RequestError('the metadata\'s grid must be rows and columns, such as "[3, 4]"') from None


def _from_safetensors(data: bytes) -> np.ndarray:
    tensor = dict(safetensors.deserialize(data)).get("embeddings")
    if tensor is None:
        raise RequestError("the safetensors file has no tensor `embeddings`")
    if tensor["dtype"] == "BF16":  # numpy has no such type
        return (np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16).view(np.float32).reshape(tensor["shape"])
    if tensor["dtype"] not in _FLOATS:
        raise RequestError(f"the embeddings must be floating point, not {tensor['dtype']}")
    return np.frombuffer(tensor["data"], _FLOATS[tensor["dtype"]]).reshape(tensor["shape"])
