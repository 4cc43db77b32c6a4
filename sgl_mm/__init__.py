"""A serving runtime for multimodal language models. docs/architecture.md is the map."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from sgl_mm.errors import RequestError, StartupError

if TYPE_CHECKING:
    from sgl_mm.offline.engine import Engine

__all__ = ["Engine", "RequestError", "StartupError"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Imported late, since every process of a server imports this package."""
    if name != "Engine":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return resolve_name("sgl_mm.offline.engine:Engine")
