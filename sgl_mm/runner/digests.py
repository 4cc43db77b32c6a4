"""Tells whether other servers, or other hosts, have the model that we have."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sgl_mm.checkpoint import Checkpoint
from sgl_mm.layers.linear import Linear, LoraWeights
from sgl_mm.models.base import Model
from sgl_mm.multimodal.hashing import digest
from sgl_mm.runner.ranks import Ranks
from sgl_mm.runner.weight_files import WeightFiles

Adapter = Mapping[Linear, LoraWeights]


def encoders_digest(
    checkpoint: Checkpoint,
    files: WeightFiles | None,
    names: Iterable[str],
    adapters: Mapping[str, Adapter],
    quantization: str | None,
) -> str:
    """The tensors' `names` and the `adapters` are the encoders' part alone."""
    normalizing = checkpoint.json("preprocessor_config.json")
    tuned = sorted((name, _digests(adapter.values())) for name, adapter in adapters.items() if adapter)
    return digest(files and files.digest(names), normalizing, quantization, tuned).hex()


def share_of_model_digest(
    model: Model, files: WeightFiles | None, names: Sequence[str], adapters: Sequence[Adapter], ranks: Ranks
) -> bytes:
    """A host's ranks divide the tensors and the adapters' layers, so that it hashes them once."""
    own = slice(ranks.place_on_host, None, ranks.on_this_host)
    configs = [
        _without_paths(source.json(name))
        for source, _ in model.weight_sources
        for name in ("config.json", "preprocessor_config.json")
    ]
    tuned = [_digests([*adapter.values()][own]) for adapter in adapters]
    return digest(files and files.digest(names[own]), configs, tuned)


def _digests(layers: Iterable[LoraWeights]) -> list[bytes]:
    return [weights.digest() for weights in layers]


def _without_paths(config: dict[str, Any]) -> list[tuple[str, Any]]:
    """Each host may keep the checkpoints that a config names somewhere else."""
    return [
        (name, _without_paths(value) if isinstance(value, dict) else value)
        for name, value in sorted(config.items())
        if not name.endswith(("_path", "model_id"))
    ]
