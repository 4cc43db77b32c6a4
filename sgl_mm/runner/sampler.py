"""From logits to tokens and logprobs. Logprobs are the model's own, before temperature, bias and penalties."""

import math
import random
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from torch import Tensor

from sgl_mm.runner.plan import Chunk, ChunkResult, Draw
from sgl_mm.sampling_params import SamplingParams, Token

Rules = Callable[[np.ndarray, list[int], int], np.ndarray]  # like `Model.apply_rules`
NOT_FINITE = "the model's output is not finite"
_GREEDY_BELOW = 1e-5
_FIRST_CANDIDATES = 256


def sample(logits: Tensor, chunks: Sequence[Chunk], rules: Rules) -> list[ChunkResult]:
    """`logits` has the wanted rows of all chunks, end to end. Rows are short, and numpy has less overhead on them."""
    rows = iter(logits.numpy())
    return [_sample_chunk([next(rows) for _ in range(chunk.num_logits)], chunk, rules) for chunk in chunks]


def _sample_chunk(rows: list[np.ndarray], chunk: Chunk, rules: Rules) -> ChunkResult:
    if not all(math.isfinite(row.max()) for row in rows):
        return ChunkResult(error=NOT_FINITE)
    params = chunk.sampling
    scored = [_describe(row, target, params) for row, target in zip(rows, chunk.targets, strict=False)]
    if chunk.draw is None:
        return ChunkResult(scored)
    # Each draw is the one that would be made without a draft, so a draft changes nothing but the speed.
    draw, accepted = chunk.draw, []
    drawn = _draw(rows[len(scored)], params, draw, rules)
    for guess, row in zip(draw.draft, rows[len(scored) + 1 :], strict=True):
        if drawn.id != guess or guess in params.stop_token_ids:
            break
        accepted.append(drawn)
        draw = Draw(draw.num_generated + 1, draw.history and [*draw.history, guess])
        drawn = _draw(row, params, draw, rules)
    return ChunkResult(scored, drawn, accepted=accepted)


def _draw(logits: np.ndarray, params: SamplingParams, draw: Draw, rules: Rules) -> Token:
    allowed = rules(logits, draw.history, draw.num_generated) if params.model_rules else logits
    token = _choose(_adjust(allowed, params, draw), params, draw)
    if params.top_logprobs is None:
        return Token(token)
    drawn = _describe(logits, token, params)
    if params.model_rules:  # its logprob is among the tokens that could be drawn
        return Token(token, float(allowed[token]) - _log_total(allowed), drawn.top)
    return drawn


def _adjust(logits: np.ndarray, params: SamplingParams, draw: Draw) -> np.ndarray:
    if draw.allowed is not None:
        bits = np.unpackbits(np.frombuffer(draw.allowed, np.uint8), count=len(logits), bitorder="little")
        logits = np.where(bits.view(bool), logits, -np.inf)
    too_early = draw.num_generated < params.min_new_tokens
    if not (params.logit_bias or params.has_penalties or too_early):
        return logits
    logits = logits.astype(np.float64)  # a copy, and wide enough for any penalty
    history = np.array(draw.history, dtype=np.int64)
    if (penalty := params.repetition_penalty) != 1:
        seen = history[history < len(logits)]  # a placeholder may have no logit
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    if params.frequency_penalty or params.presence_penalty:
        generated, counts = np.unique(history[len(history) - draw.num_generated :], return_counts=True)
        logits[generated] -= params.frequency_penalty * counts + params.presence_penalty
    logits[list(params.logit_bias)] += list(params.logit_bias.values())
    stops = list(params.stop_token_ids)
    if too_early and np.isfinite(np.delete(logits, stops)).any():  # a grammar may allow nothing else
        logits[stops] = -np.inf
    return logits


def _choose(logits: np.ndarray, params: SamplingParams, draw: Draw) -> int:
    if params.temperature < _GREEDY_BELOW or params.top_k == 1:
        return int(logits.argmax())
    weights = np.exp((logits - logits.max()) / params.temperature)
    ids = _candidates(weights, params)
    totals = np.cumsum(weights if ids is None else weights[ids], dtype=np.float64)
    uniform = random.Random(params.seed << 32 | draw.num_generated).random()
    index = int(np.searchsorted(totals, (1 - uniform) * totals[-1]))
    return index if ids is None else int(ids[index])


def _candidates(weights: np.ndarray, params: SamplingParams) -> np.ndarray | None:
    """The ids left by top-k, then top-p, then min-p; None for all. The largest weight is 1."""
    ids = _largest(weights, params.top_k) if 0 < params.top_k < len(weights) else None
    if params.top_p < 1:
        needed = params.top_p * (weights if ids is None else weights[ids]).sum(dtype=np.float64)
        for ranked in _growing_rankings(weights) if ids is None else [ids]:
            totals = np.cumsum(weights[ranked], dtype=np.float64)
            if totals[-1] >= needed:
                break
        ids = ranked[: np.searchsorted(totals, needed) + 1]
    if params.min_p > 0:
        ids = np.flatnonzero(weights >= params.min_p) if ids is None else ids[weights[ids] >= params.min_p]
    return ids


def _growing_rankings(weights: np.ndarray) -> Iterator[np.ndarray]:
    """Most of the mass is usually in a few tokens, and sorting all of them would cost more than the model's step."""
    count = _FIRST_CANDIDATES
    while count < len(weights):
        yield _largest(weights, count)
        count *= 16
    yield _largest(weights, len(weights))


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """Indices, largest value first; ties go to the lower index."""
    ids = np.sort(np.argpartition(values, -count)[-count:]) if count < len(values) else np.arange(len(values))
    return ids[np.argsort(-values[ids], kind="stable")]


def _describe(logits: np.ndarray, token: int, params: SamplingParams) -> Token:
    if token >= len(logits):  # a placeholder may have no logit
        return Token(token)
    log_total = _log_total(logits)
    best = (_largest(logits, params.top_logprobs).tolist() if params.top_logprobs else []) + params.logprob_ids
    return Token(token, float(logits[token]) - log_total, [(other, float(logits[other]) - log_total) for other in best])


def _log_total(logits: np.ndarray) -> float:
    peak = float(logits.max())
    return peak + math.log(np.exp(logits - peak).sum())
