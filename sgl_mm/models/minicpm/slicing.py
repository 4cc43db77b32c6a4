"""An image becomes an overview and a grid of slices, each of about the same area, in whole patches."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Slicer:
    side: int  # of a square with that area
    patch: int

    def fit(self, width: float, height: float) -> tuple[int, int]:
        aspect = width / height
        height = int(self.side / math.sqrt(aspect))
        return _multiple(int(height * aspect), self.patch), _multiple(height, self.patch)

    def grid(self, width: int, height: int, most: int) -> tuple[int, int]:
        """Columns and rows. One by one means no slices."""
        wanted = min(math.ceil(width * height / self.side**2), most)
        if wanted <= 1:
            return 1, 1
        counts = range(max(wanted - 1, 2), min(wanted + 1, most) + 1)
        grids = [(across, count // across) for count in counts for across in range(1, count + 1) if not count % across]
        return min(grids, key=lambda grid: abs(math.log(width / height) - math.log(grid[0] / grid[1])))

    def sliced_size(self, width: int, height: int, columns: int, rows: int) -> tuple[int, int]:
        across, down = self.fit(_multiple(width, columns) / columns, _multiple(height, rows) / rows)
        return across * columns, down * rows


def _multiple(length: int, step: int) -> int:
    return max(round(length / step), 1) * step
