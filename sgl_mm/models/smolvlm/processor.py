"""Cuts an image into square tiles, and adds a small view of the whole. Each is an item."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec
from PIL import Image

from sgl_mm.checkpoint import Checkpoint
from sgl_mm.errors import RequestError
from sgl_mm.media.image import channels_first
from sgl_mm.models.smolvlm.config import Size, SmolVLMConfig, read_image_config
from sgl_mm.multimodal.items import Modality
from sgl_mm.multimodal.processor import Piece, ProcessedMedium, Processor

IMAGE, BOUNDARY, OVERVIEW = "<image>", "<fake_token_around_image>", "<global-img>"
MAX_EDGE = 4096  # the publisher's limit
NAMED_GRID = 6  # the tokenizer has a token for each tile of such a grid


class ImageSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The fields are the `mm_processor_kwargs` that this family takes."""

    do_image_splitting: bool
    do_resize: bool
    size: Size

    def __post_init__(self) -> None:
        if not 1 <= self.size.longest_edge <= MAX_EDGE:
            raise ValueError(f"size.longest_edge must be from 1 to {MAX_EDGE}")


class SmolVLMProcessor(Processor):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config, self._image = checkpoint.config(SmolVLMConfig), read_image_config(checkpoint)
        self._tile = self._image.max_image_size.longest_edge
        self._patches = (self._tile // config.vision_config.patch_size) ** 2
        self._tokens = self._patches // config.scale_factor**2
        self.placeholders = self.fill_tokens = {Modality.IMAGE: IMAGE}
        grid = [_tile_name(row, column) for row in range(NAMED_GRID) for column in range(NAMED_GRID)]
        self.markup_tokens = (BOUNDARY, OVERVIEW, *grid)

    def settings(self, modality: Modality, low_detail: bool, overrides: Mapping[str, Any]) -> ImageSettings:
        fields = {name: getattr(self._image, name) for name in ImageSettings.__struct_fields__} | dict(overrides)
        if low_detail:
            fields["do_image_splitting"] = False
        return msgspec.convert(fields, ImageSettings)

    def process_image(self, image: Image.Image, settings: ImageSettings) -> ProcessedMedium:
        tile, resample = self._tile, self._image.resample
        if settings.do_resize:
            image = image.resize(_scale_to_edge(image.size, settings.size.longest_edge), resample)
        tiles, markup = [], ""
        if settings.do_image_splitting:
            if max(image.size) > MAX_EDGE:
                raise RequestError(f"without do_resize, a side may have at most {MAX_EDGE} pixels")
            columns, rows = _grid(image.size, tile)
            image = image.resize((columns * tile, rows * tile), resample)
            if columns * rows > 1:
                for row in range(rows):
                    for column in range(columns):
                        tiles.append(image.crop((column * tile, row * tile, (column + 1) * tile, (row + 1) * tile)))
                        markup += BOUNDARY + _tile_name(row, column) + IMAGE
                    markup += "\n"
                markup += "\n"
        tiles.append(image.resize((tile, tile), resample))
        pieces = tuple(Piece.of(channels_first(pixels), self._tokens, self._patches) for pixels in tiles)
        return ProcessedMedium(Modality.IMAGE, markup + BOUNDARY + OVERVIEW + IMAGE + BOUNDARY, pieces)


def _tile_name(row: int, column: int) -> str:
    return f"<row_{row + 1}_col_{column + 1}>"


def _short_side(size: tuple[int, int], long_side: int) -> int:
    """Rounded through the aspect ratio exactly as the publisher does: one pixel can change the grid."""
    aspect = size[0] / size[1]
    return int(long_side / aspect if aspect >= 1 else long_side * aspect)


def _oriented(size: tuple[int, int], long_side: int, short_side: int) -> tuple[int, int]:
    return (long_side, max(short_side, 1)) if size[0] >= size[1] else (max(short_side, 1), long_side)


def _scale_to_edge(size: tuple[int, int], edge: int) -> tuple[int, int]:
    short_side = _short_side(size, edge)
    return _oriented(size, edge, short_side + short_side % 2)


def _grid(size: tuple[int, int], tile: int) -> tuple[int, int]:
    """Columns and rows."""
    along = math.ceil(max(size) / tile)
    return _oriented(size, along, math.ceil(_short_side(size, along * tile) / tile))
