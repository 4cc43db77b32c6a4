"""Merges text and media into the decoder's input."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from sgl_mm.multimodal.items import Modality, MultimodalDataItem, Placement

logger = logging.getLogger(__name__)
FeatureFunction = Callable[[Sequence[MultimodalDataItem]], Sequence[Tensor]]


def general_mm_embed_routine(
    input_ids: Tensor,
    embed_tokens: Callable[[Tensor], Tensor],
    feature_functions: Mapping[Modality, FeatureFunction],
    missing_items: Iterable[MultimodalDataItem],
    placements: Iterable[Placement],
    cache: dict[bytes, Tensor],
) -> tuple[Tensor, dict[bytes, str]]:
    """Embed a step's tokens, with items' rows in place of their placeholders.

    The missing items of all requests are encoded into `cache`, in one call per modality. Returns the
    embeddings, and the cause for each item that failed: such an item's rows are left as they were.
    """
    failures = encode_items(feature_functions, missing_items, cache)
    # A placeholder's id may lie past the end of the table.
    placements, text_ids = list(placements), input_ids.clone()
    for _, _, target, rows in placements:
        text_ids[target : target + rows] = 0
    embeddings = embed_tokens(text_ids)
    for digest, source, target, rows in placements:
        if digest in cache:
            embeddings[target : target + rows] = cache[digest][source : source + rows]
    return embeddings, failures


def encode_items(
    feature_functions: Mapping[Modality, FeatureFunction],
    items: Iterable[MultimodalDataItem],
    cache: dict[bytes, Tensor],
) -> dict[bytes, str]:
    batches = defaultdict(list)
    for item in items:
        if item.precomputed:
            cache[item.digest] = torch.tensor(item.feature)
        else:
            batches[item.modality].append(item)
    failures: dict[bytes, str] = {}
    for modality, batch in batches.items():
        failures |= _encode(feature_functions[modality], batch, cache)
    return failures


def _encode(encode: FeatureFunction, items: list[MultimodalDataItem], cache: dict[bytes, Tensor]) -> dict[bytes, str]:
    try:
        outputs = list(zip(items, encode(items), strict=True))
        for item, rows in outputs:
            if len(rows) != item.num_tokens:
                raise ValueError(f"the encoder gave {len(rows)} rows for {item.num_tokens} placeholders")
            if not rows.isfinite().all():
                raise ValueError("the encoder's output is not finite")
    except Exception as error:
        if len(items) == 1:
            logger.exception("An item could not be encoded")
            return {items[0].digest: str(error)}
        # One request's item must not fail the others.
        return {digest: cause for item in items for digest, cause in _encode(encode, [item], cache).items()}
    # A view would keep its whole batch in memory, past the cache's budget.
    cache.update((item.digest, rows.clone()) for item, rows in outputs)
    return {}
