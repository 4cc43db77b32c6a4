"""The order in which waiting requests start."""

from collections.abc import Sequence

from sgl_mm.scheduler.kv_manager import KVManager
from sgl_mm.scheduler.request import Request

# A second of waiting counts like this many cached tokens, so nobody is overtaken for ever.
AGEING_TOKENS_PER_SECOND = 200
# Only the oldest requests are ranked, which bounds the cost of a step.
RANKED_REQUESTS = 128
# Fewer shared tokens than this are quicker to compute twice than to wait for.
WORTH_WAITING_TOKENS = 8


def rank(waiting: Sequence[Request], kv: KVManager) -> list[tuple[Request, int]]:
    """Longest cached prefix first, with ageing. Takes requests oldest first; gives each with its prefix's length."""
    matched = [(request, kv.reusable_length(request)) for request in waiting[:RANKED_REQUESTS]]
    return sorted(matched, key=lambda pair: AGEING_TOKENS_PER_SECOND * pair[0].arrival - pair[1])


def prefix_is_coming(request: Request, cached: int, running: Sequence[Request]) -> bool:
    """Whether a running request is about to compute more of this one's prefix."""
    end = cached + WORTH_WAITING_TOKENS
    return end <= request.logits_from and any(
        other.num_shared < end <= other.prompt_length
        and other.namespace == request.namespace
        and other.cache_ids[end - 1] == request.cache_ids[end - 1]
        and other.cache_ids[:end] == request.cache_ids[:end]
        for other in running
    )
