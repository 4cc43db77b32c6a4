"""Embeddings that a request brings itself: safetensors, or .npy without pickle."""

import io

import numpy as np
import safetensors

from sgl_mm.errors import RequestError

_FLOATS = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}


def decode_embeddings(data: bytes, width: int) -> np.ndarray:
    """Float32, [rows, width]."""
    try:
        array = (
            np.load(io.BytesIO(data), allow_pickle=False) if data.startswith(b"\x93NUMPY") else _from_safetensors(data)
        )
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
    return array


def _from_safetensors(data: bytes) -> np.ndarray:
    tensor = dict(safetensors.deserialize(data)).get("embeddings")
    if tensor is None:
        raise RequestError("the safetensors file has no tensor `embeddings`")
    if tensor["dtype"] == "BF16":  # numpy has no such type
        return (np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16).view(np.float32).reshape(tensor["shape"])
    if tensor["dtype"] not in _FLOATS:
        raise RequestError(f"the embeddings must be floating point, not {tensor['dtype']}")
    return np.frombuffer(tensor["data"], _FLOATS[tensor["dtype"]]).reshape(tensor["shape"])
