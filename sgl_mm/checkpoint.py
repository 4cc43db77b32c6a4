"""A checkpoint's files, from a folder or the Hugging Face hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from sgl_mm.errors import StartupError

T = TypeVar("T")
_WEIGHTS, _WEIGHT_INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    hub_name: str | None = None

    @classmethod
    def open(cls, model_path: str) -> "Checkpoint":
        """Gets the small files only, so that a model we can't run is refused before its weights are downloaded."""
        checkpoint = cls._find(model_path, ["*.json", "*.jinja"])
        if not (checkpoint.folder / "config.json").is_file():
            raise StartupError(f"{model_path} has no config.json.")
        return checkpoint

    @classmethod
    def open_adapter(cls, path: str) -> "Checkpoint":
        return cls._find(path, ["adapter_config.json"])

    @classmethod
    def _find(cls, path: str, patterns: list[str]) -> "Checkpoint":
        if (folder := Path(path).expanduser()).is_dir():
            return cls(folder.resolve())
        if path.startswith(("/", ".", "~")):
            raise StartupError(f"There is no folder {path}.")
        return cls(_download(path, patterns), path)

    def related(self, name: str) -> "Checkpoint":
        """Another checkpoint that this one's config names: a folder beside it, else a path or a hub name."""
        return Checkpoint.open(str(self.folder / name) if (self.folder / name).is_dir() else name)

    def download(self, files: list[Path]) -> None:
        missing = [file.name for file in files if not file.is_file()]
        if missing and self.hub_name:
            _download(self.hub_name, missing, revision=self.folder.name)

    def weight_files(self) -> list[Path]:
        shards = self.json(_WEIGHT_INDEX).get("weight_map", {}).values()
        return [self.folder / name for name in sorted(set(shards)) or [_WEIGHTS]]

    def json(self, name: str) -> dict[str, Any]:
        """A file's contents; empty where there is no such file."""
        try:
            return json.loads((self.folder / name).read_bytes())
        except FileNotFoundError:
            return {}
        except ValueError as error:
            raise StartupError(f"{self.folder / name} is not JSON: {error}.") from error

    def config(self, kind: type[T], name: str = "config.json", contents: dict[str, Any] | None = None) -> T:
        """A file as a typed config; `contents` stands in for the file's own."""
        try:
            return msgspec.convert(self.json(name) if contents is None else contents, kind)
        except msgspec.ValidationError as error:
            if not (self.folder / name).is_file():
                raise StartupError(f"{self.folder} has no {name}, which this model needs.") from error
            raise StartupError(f"{self.folder / name} has a setting that is not supported: {error}.") from error

    def image_config(self, kind: type[T]) -> T:
        """The image processor's settings, which transformers 5 saves inside the processor's."""
        if nested := self.json("processor_config.json").get("image_processor"):
            return self.config(kind, "processor_config.json", nested)
        return self.config(kind, "preprocessor_config.json")


def _download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except GatedRepoError as error:
        raise StartupError(f"{name} is gated: accept its licence on huggingface.co, and set HF_TOKEN.") from error
    except RepositoryNotFoundError as error:
        message = (
            f"{name} is no folder, and the hub has no such model: check the name, or set HF_TOKEN if it's private."
        )
        raise StartupError(message) from error
    except Exception as error:  # the hub's client raises many kinds, with no common base
        cause = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        raise StartupError(f"{name} is no folder, and could not be downloaded from the hub: {cause}") from error
