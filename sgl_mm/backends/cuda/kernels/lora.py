"""A product in which each row picks its own matrix. A LoRA update is two of them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sgl_mm.backends.cuda.kernels.launch import launch, rows_at_once

_FEW_ROWS = 128


@triton.jit(do_not_specialize=["num_rows"])
def _picked_product(
    x: tl.tensor, matrices: tl.tensor, scales: tl.tensor, ids: tl.tensor, out: tl.tensor, num_rows: int, inputs: int,
    outputs: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    own, starts = tl.load(ids + rows, rows < num_rows, -1), rows.to(tl.int64)[:, None]
    result = tl.zeros((ROWS, COLUMNS), tl.float32)
    # The scheduler sorts a step by adapter, so a tile has few.
    for picked in range(tl.min(tl.where(own < 0, 2147483647, own)), tl.max(own) + 1):
        takes, sums = (own == picked)[:, None], tl.zeros((ROWS, COLUMNS), tl.float32)
        matrix = matrices + (picked * outputs + columns).to(tl.int64)[None, :] * inputs
        for at in range(0, inputs, DEPTH):
            d = at + tl.arange(0, DEPTH)
            left = tl.load(x + starts * inputs + d[None, :], takes & (d < inputs)[None, :], 0.0)
            right = tl.load(matrix + d[:, None], (d < inputs)[:, None] & (columns < outputs)[None, :], 0.0)
            sums = tl.dot(left, right, sums, input_precision="ieee")
        if scales is not None:
            sums *= tl.load(scales + picked)
        result = tl.where(takes, sums, result)
    inside = (rows < num_rows)[:, None] & (columns < outputs)[None, :]
    tl.store(out + starts * outputs + columns[None, :], result, inside)


def picked_product(x: Tensor, matrices: Tensor, scales: Tensor | None, ids: Tensor, dtype: torch.dtype) -> Tensor:
    """scales[id] * x @ matrices[id].T for each row, and zeros for an id of -1."""
    rows, (_, outputs, inputs) = len(x), matrices.shape
    # Few rows wait for memory, and small tiles spread the reading over more multiprocessors.
    tile_rows, columns, depth = (16, 16, 128) if rows <= _FEW_ROWS else (64, 64, 32)
    if x.is_cpu:
        tile_rows, columns, depth = rows_at_once(x, rows, 256), 256, 256
    out, grid = x.new_empty(rows, outputs, dtype=dtype), (triton.cdiv(rows, tile_rows), triton.cdiv(outputs, columns))
    arguments = x, matrices, scales, ids, out, rows, inputs, outputs
    launch(_picked_product, grid, *arguments, ROWS=tile_rows, COLUMNS=columns, DEPTH=depth)
    return out
