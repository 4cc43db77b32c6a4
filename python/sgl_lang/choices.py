"""Ways to pick among choices from their tokens' logprobs. The choice with the largest score wins."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

Logprobs = Sequence[Sequence[float]]  # for each choice, of each of its tokens


@dataclass(frozen=True)
class ChoicesMethod:
    scores: Callable[[Logprobs], Sequence[Any]]
    is_relative: bool = False  # it gets each logprob less the one that the token has without the prompt


def _means(logprobs: Logprobs) -> list[float]:
    return [fmean(own) for own in logprobs]


def _token_by_token(logprobs: Logprobs) -> list[list[float]]:
    """A choice that has ended goes on at its mean."""
    longest = max(map(len, logprobs))
    return [[*own, *[fmean(own)] * (longest - len(own))] for own in logprobs]


token_length_normalized = ChoicesMethod(_means)
greedy_token_selection = ChoicesMethod(_token_by_token)
unconditional_likelihood_normalized = ChoicesMethod(_means, is_relative=True)
