from collections import Counter

import numpy as np
import pytest
import torch

from sgl_mm.runner.plan import Chunk, Draw
from sgl_mm.runner.sampler import sample
from sgl_mm.sampling_params import SamplingParams

LOGITS = np.log([0.1, 0.4, 0.05, 0.25, 0.2]).tolist()


def draw(logits, position=0, history=(), **params):
    chunk = Chunk(0, 0, [0], b"", [], SamplingParams(9, **params), 0, [], Draw(position, list(history)))
    return sample(torch.tensor([logits]), [chunk], rules=None)[0]


@pytest.mark.parametrize(
    ("params", "weights"),
    [
        ({}, [0.1, 0.4, 0.05, 0.25, 0.2]),
        ({"temperature": 0.5}, [0.01, 0.16, 0.0025, 0.0625, 0.04]),
        ({"temperature": 0.0}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_k": 99}, [0.1, 0.4, 0.05, 0.25, 0.2]),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_p": 0.0}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
        ({"min_p": 0.2}, [0.1, 0.4, 0, 0.25, 0.2]),
        ({"min_p": 0.6, "top_p": 0.9}, [0, 0.4, 0, 0.25, 0]),
        ({"logit_bias": {1: -100.0, 2: float(np.log(3))}}, [0.1, 0, 0.15, 0.25, 0.2]),
        ({"min_new_tokens": 10**6, "stop_token_ids": frozenset([1])}, [0.1, 0, 0.05, 0.25, 0.2]),
    ],
    ids=str,
)
def test_draws_follow_the_distribution(params, weights):
    counts = Counter(draw(LOGITS, position, **{"temperature": 1.0, **params}).drawn.id for position in range(3000))
    assert set(counts) == set(np.flatnonzero(weights))
    assert [counts[token] / 3000 for token in range(5)] == pytest.approx(np.divide(weights, sum(weights)), abs=0.03)


def test_top_p_reaches_far_into_a_flat_vocabulary():
    logits = np.linspace(0, -1e-3, 10_000).tolist()
    assert 4500 < max(draw(logits, temperature=1.0, top_p=0.5, seed=seed).drawn.id for seed in range(100)) < 5000


@pytest.mark.parametrize(
    ("logits", "params", "winner"),
    [
        # Token 0 is in the prompt, token 1 twice in the reply, and token 2 nowhere.
        ([2.0, 2.1, 1.5], {"repetition_penalty": 1.5}, 2),
        ([-1.0, -1.1, -1.4], {"repetition_penalty": 1.5}, 2),
        ([1.0, 1.5, 0.9], {"presence_penalty": 0.4}, 1),
        ([1.0, 1.5, 0.9], {"presence_penalty": 0.6}, 0),
        ([1.0, 1.5, 0.9], {"frequency_penalty": 0.3}, 0),
    ],
)
def test_penalties(logits, params, winner):
    assert draw(logits, 2, [7, 0, 1, 1], **params).drawn.id == winner


def test_logprobs_are_the_models_own():
    token = draw(LOGITS, top_logprobs=2, logit_bias={2: 50.0}).drawn
    assert (token.id, token.logprob) == (2, pytest.approx(LOGITS[2]))
    assert token.top == [(1, pytest.approx(LOGITS[1])), (3, pytest.approx(LOGITS[3]))]


def test_logits_that_are_not_finite_are_an_error():
    assert "not finite" in draw([0.0, float("nan")]).error
