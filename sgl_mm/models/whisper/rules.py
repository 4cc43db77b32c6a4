"""Which tokens may follow in a transcript."""

import numpy as np

from sgl_mm.models.whisper.config import TokenConfig


def apply_rules(config: TokenConfig, logits: np.ndarray, history: list[int], num_generated: int) -> np.ndarray:
    logits, prompt_length = logits.copy(), len(history) - num_generated
    logits[config.suppress_tokens or []] = -np.inf
    logits[config.end + 1 : config.first_timestamp] = -np.inf
    if not num_generated:
        logits[config.begin_suppress_tokens or []] = -np.inf
    if history[prompt_length - 1] == config.no_timestamps_token_id:
        logits[config.first_timestamp :] = -np.inf
    else:
        _apply_timestamp_rules(config, logits, history[prompt_length:])
    return logits


def _apply_timestamp_rules(config: TokenConfig, logits: np.ndarray, reply: list[int]) -> None:
    """A reply is segments of the form: start time, text, end time. Times never go back."""
    first = config.first_timestamp
    times = [token for token in reply if token >= first]
    if not reply:
        logits[:first] = logits[first + config.max_initial_timestamp_index + 1 :] = -np.inf
    elif reply[-1] < first:  # within a segment, which must last some time
        logits[first : times[-1] + 1] = -np.inf
    elif len(times) % 2:  # after a start
        logits[first:] = -np.inf
    else:  # after an end
        logits[: config.end] = logits[first : times[-1]] = -np.inf
    # One moment's probability is spread over neighbouring timestamps, so they compete with text as one.
    if np.logaddexp.reduce(logits[first:]) > logits[:first].max():
        logits[:first] = -np.inf
