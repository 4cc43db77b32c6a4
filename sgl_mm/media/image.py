"""From a file's bytes to the upright RGB picture that a viewer would show."""

import io
import warnings

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, UnidentifiedImageError

from sgl_mm.errors import RequestError

# Pillow's other readers are rarely used and less hardened, and one of them runs Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF", "TIFF", "BMP", "PPM", "ICO")
# JPEG's own limit. A resize takes memory in proportion to a side's length, however few the pixels.
MAX_SIDE = 65535
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
warnings.filterwarnings("ignore", module=r"PIL\.")  # about one user's file, and of no use in the server's log


def allow_pixels(max_pixels: int) -> None:
    """Pillow's own guard, which also covers frames inside a file, refuses at twice this setting."""
    Image.MAX_IMAGE_PIXELS = max_pixels


def decode_image(data: bytes, max_pixels: int) -> Image.Image:
    """The format is decided by the bytes. Of several frames or pages, this is the first."""
    if not data:
        raise RequestError("the image is empty")
    too_large = RequestError(f"the image has more than {max_pixels} pixels, the limit of --max-image-pixels")
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > max_pixels:
            raise too_large
        if max(image.size) > MAX_SIDE:
            raise RequestError(f"the image has a side of {max(image.size)} pixels, and the limit is {MAX_SIDE}")
        image.load()
        turn, rgb = _turn_upright(image), _to_rgb(image)
        return rgb if turn is None else rgb.transpose(turn)
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise RequestError(f"the data is not an image in a known format ({', '.join(FORMATS)})") from None
    except Exception as error:  # decoders raise many kinds on bad data
        raise RequestError(f"the image is damaged or cut off: {error}") from None


def split_pngs(data: bytes) -> list[bytes]:
    """PNG files that were joined end to end."""
    files, start, at = [], 0, len(_PNG_SIGNATURE)
    while at < len(data) and data.startswith(_PNG_SIGNATURE, start):
        kind, at = data[at + 4 : at + 8], at + 12 + int.from_bytes(data[at : at + 4])
        if kind == b"IEND":
            files.append(data[start:at])
            start, at = at, at + len(_PNG_SIGNATURE)
    if start != len(data) or not files:
        raise RequestError("the data is not whole PNG files, end to end")
    return files


def channels_first(image: Image.Image) -> np.ndarray:
    """uint8, [3, height, width]."""
    return np.stack([np.asarray(band) for band in image.split()])


def resize(image: Image.Image, size: tuple[int, int], resample: int) -> Image.Image:
    """Across and then down, as the models were trained. Pillow 13 may swap the passes, which rounds differently."""
    for step in ((size[0], image.height), size):
        image = image if image.size == step else image.resize(step, resample)
    return image


def cut_tiles(image: Image.Image, columns: int, rows: int) -> list[Image.Image]:
    """Row by row."""
    width, height = image.width // columns, image.height // rows
    corners = ((column * width, row * height) for row in range(rows) for column in range(columns))
    return [image.crop((left, top, left + width, top + height)) for left, top in corners]


def on_canvas(image: Image.Image, size: tuple[int, int], colour: str) -> Image.Image:
    """Padded on the right and at the bottom."""
    canvas = Image.new("RGB", size, colour)
    canvas.paste(image)
    return canvas


def _turn_upright(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # broken metadata doesn't spoil the picture
        return None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _grey_to_8_bits(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def _grey_to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip at 255. 32-bit files state no range, so take the smallest usual one that holds them."""
    values = np.nan_to_num(np.asarray(image).astype(np.float32), copy=False, posinf=0, neginf=0)
    peak = float(values.max())
    ranges = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    white = next((top for top in ranges if peak <= top), peak)
    if "transparency" in image.info:
        values[values == image.info["transparency"]] = white
    values *= 255 / white
    return Image.fromarray(values.clip(0, 255, out=values).round(out=values).astype(np.uint8))
