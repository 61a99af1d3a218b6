import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

from rljax.sampling import draw, filter_logits


@pytest.mark.parametrize("settings", [(5, 1.0, 0.0), (0, 0.8, 0.0), (0, 1e-6, 0.0), (0, 1.0, 0.1), (40, 0.9, 0.05)])
def test_filters_keep_what_transformers_keeps(settings):
    top_k, top_p, min_p = settings
    logits = 2 * np.random.default_rng(0).standard_normal((20, 300), np.float32)
    expected = transformers.TopKLogitsWarper(top_k or 300)(None, torch.tensor(logits))
    expected = transformers.MinPLogitsWarper(min_p)(None, transformers.TopPLogitsWarper(top_p)(None, expected))
    np.testing.assert_array_equal(filter_logits(logits, top_k=top_k, top_p=top_p, min_p=min_p), expected.numpy())


def test_draws_follow_the_distribution_and_never_take_a_masked_token():
    probabilities = np.zeros(700)
    probabilities[[0, 5, 127, 128, 400, 699]] = [0.3, 0.05, 0.15, 0.2, 0.1, 0.2]
    keys = jax.random.split(jax.random.key(0), 40_000)
    tokens, logprobs = jax.jit(jax.vmap(draw, (0, None)))(keys, jnp.log(probabilities) + 3)
    assert (probabilities[tokens] > 0).all()
    np.testing.assert_allclose(np.bincount(tokens, minlength=700) / len(keys), probabilities, atol=0.008)
    np.testing.assert_allclose(logprobs, np.log(probabilities[tokens]), atol=1e-5)
