"""Builds a model, cuts it down to what this process runs, and loads that."""

from collections.abc import Container, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from sgl_mm.backends.base import Backend
from sgl_mm.backends.transfer import HOST
from sgl_mm.checkpoint import Checkpoint
from sgl_mm.errors import StartupError
from sgl_mm.host import available_memory
from sgl_mm.layers.base import Shape, WeightedLayer
from sgl_mm.layers.linear import Linear, LoraWeights
from sgl_mm.models.base import BuiltInAdapter, Decoder, Model
from sgl_mm.models.registry import family_of
from sgl_mm.multimodal.binding import Lora
from sgl_mm.runner.adapters import Linears, built_in_tensors, read_built_in, read_peft
from sgl_mm.runner.digests import Adapter, encoders_digest, share_of_model_digest
from sgl_mm.runner.ranks import Ranks
from sgl_mm.runner.weight_files import WeightFiles
from sgl_mm.server_args import MEGABYTE, ServerArgs

Layers = dict[WeightedLayer, dict[str, Shape]]  # each one's tensors, by their names in the checkpoint


class Loaded(NamedTuple):
    model: Model
    loras: list[Lora]
    encoders_digest: str  # where servers compare it
    own_digest: bytes  # of this rank's share of the whole model, where hosts compare it


def load_model(
    checkpoint: Checkpoint, backend: Backend, args: ServerArgs | None = None, ranks: Ranks | None = None
) -> Loaded:
    args, ranks = args or ServerArgs(), ranks or Ranks()
    model: Model = family_of(checkpoint).model_class()(checkpoint, backend)
    _check_sizes(model.decoder, args)
    layers, in_decoder = wanted_tensors(model), set(model.decoder.modules())
    linears = {layer: wanted for layer, wanted in layers.items() if isinstance(layer, Linear)}
    files = None if args.load_format == "dummy" else _checked_files(checkpoint, model, linears)
    read = files.read if files else partial(_random_tensor, backend.device)
    adapters = _read_own_adapters(model, files)
    on_encoders: dict[str, Adapter] = {}
    adaptable = {layer: wanted for layer, wanted in linears.items() if layer is not model.decoder.lm_head}
    for name, path in args.adapter_paths().items():
        source = model.adapters[Lora(name).key] = Checkpoint.open_adapter(path)
        adapters.append(read_peft(source, adaptable, partial(is_skipped, model)))
        on_encoders[name] = {linear: weights for linear, weights in adapters[-1].items() if linear not in in_decoder}

    kept = _divide(model, args, ranks)
    own = {layer: wanted for layer, wanted in layers.items() if layer in kept}
    if backend.device == HOST:
        _check_memory(own, files.int4 if files else (), args, ranks)
    is_quiet = ranks.everyone.rank > 0
    for layer, wanted in tqdm(own.items(), "Loading weights", unit="layer", mininterval=0.5, disable=is_quiet):
        tensors = {name: read(name, shape) for name, shape in wanted.items()}
        if isinstance(layer, Linear):
            layer.load(tensors)
            layer.load_adapters([adapter.get(layer) for adapter in adapters])
        else:
            layer.load({name: layer.own_part(tensor).to(backend.device) for name, tensor in tensors.items()})

    for_servers, for_hosts = "", b""
    if args.encoder_only or args.encoder_urls:
        names = (name for layer, wanted in layers.items() if layer not in in_decoder for name in wanted)
        for_servers = encoders_digest(checkpoint, files, names, on_encoders, args.quantization)
    if args.nnodes > 1:
        every_name = sorted({name for wanted in layers.values() for name in wanted})  # the model is cut down by now
        for_hosts = share_of_model_digest(model, files, every_name, adapters, ranks)
    return Loaded(model, [Lora(name, bool(part)) for name, part in on_encoders.items()], for_servers, for_hosts)


def all_wanted(model: Model) -> dict[str, Shape]:
    """Every tensor that the model takes from its weight files."""
    wanted = {name: shape for layer in wanted_tensors(model).values() for name, shape in layer.items()}
    for adapter in model.adapters.values():
        if isinstance(adapter, BuiltInAdapter):
            wanted |= built_in_tensors(adapter, _in_decoder_layers(model))
    return wanted


def is_skipped(model: Model, name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in model.skipped_weights)


def wanted_tensors(model: Model) -> Layers:
    def checkpoint_name(name: str) -> str:
        for ours, theirs in model.checkpoint_prefixes:
            if name.startswith(ours):
                return theirs + name.removeprefix(ours)
        return name

    return {
        layer: {checkpoint_name(name): shape for name, shape in layer.wanted(path).items()}
        for path, layer in model.named_modules()
        if isinstance(layer, WeightedLayer)
    }


def _in_decoder_layers(model: Model) -> Linears:
    in_layers, layers = set(model.decoder.layers.modules()), wanted_tensors(model)
    return {layer: wanted for layer, wanted in layers.items() if isinstance(layer, Linear) and layer in in_layers}


def _read_own_adapters(model: Model, files: WeightFiles | None) -> list[dict[Linear, LoraWeights]]:
    """With random weights they change nothing."""
    if files is None:
        return [{} for _ in model.adapters]
    linears = _in_decoder_layers(model)
    return [
        read_peft(adapter, linears, partial(is_skipped, model))
        if isinstance(adapter, Checkpoint)
        else read_built_in(adapter, linears, files.read)
        for adapter in model.adapters.values()
    ]


def _checked_files(checkpoint: Checkpoint, model: Model, linears: Linears) -> WeightFiles:
    matrices = [[name for name in wanted if name.endswith(".weight")] for wanted in linears.values()]
    files = WeightFiles(model, (name for names in matrices for name in names))
    files.check(all_wanted(model), partial(is_skipped, model), checkpoint.folder)
    for names in matrices:
        if len({name in files.int4 for name in names}) > 1:
            raise StartupError(f"{', '.join(names)} run as one layer, so all or none of them must be quantized.")
    return files


def _check_sizes(decoder: Decoder, args: ServerArgs) -> None:
    heads, kv_heads, depth = decoder.heads, decoder.shape.kv_heads, len(decoder.layers)
    sizes = [size for size in range(1, heads + 1) if not (heads % size or (kv_heads % size and size % kv_heads))]
    if args.tp_size not in sizes:
        raise StartupError(
            f"--tp-size {args.tp_size} does not divide the model's {heads} heads, with {kv_heads} for keys and values. "
            f"These sizes do: {', '.join(map(str, sizes))}."
        )
    if args.pp_size > depth:
        raise StartupError(f"--pp-size {args.pp_size} is more than the model's {depth} layers.")


def _divide(model: Model, args: ServerArgs, ranks: Ranks) -> set[nn.Module]:
    """Returns the modules that this process runs."""
    decoder = model.decoder
    if args.encoder_only:
        decoder.divide(ranks.tensor, range(0))
        return set(model.modules()) - set(decoder.modules())
    if ranks.everyone.size > 1:
        decoder.divide(ranks.tensor, ranks.own_layers(len(decoder.layers)))
    elsewhere = [decoder.embed_tokens] * (ranks.stage > 0), [decoder.norm, decoder.lm_head] * (not ranks.is_last_stage)
    return set(model.modules()).difference(*elsewhere)


def _check_memory(
    layers: Mapping[WeightedLayer, Mapping[str, Shape]], int4: Container[str], args: ServerArgs, ranks: Ranks
) -> None:
    """By the least that they can take. Otherwise the system would kill us, with no word of why."""
    needed = ranks.on_this_host * sum(
        layer.own_size * (0.5 if next(iter(wanted)) in int4 else 1 if args.quantization else 2)
        for layer, wanted in layers.items()
        if isinstance(layer, Linear)
    )
    if needed > (free := available_memory()):
        raise StartupError(
            f"The model's weights need {needed / MEGABYTE:.0f} MB, and only {max(free, 0) // MEGABYTE} MB "
            "of memory are free: try a smaller model, a 4-bit checkpoint or --quantization int8."
        )


def _random_tensor(device: torch.device, name: str, shape: Shape) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=device).uniform_(-0.03, 0.03)
