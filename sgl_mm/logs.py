"""Both processes log alike, to standard error."""

import logging


def configure_logging() -> None:
    logging.basicConfig(format="[%(asctime)s] %(message)s", datefmt="%H:%M:%S", level=logging.WARNING)
    logging.getLogger("sgl_mm").setLevel(logging.INFO)
