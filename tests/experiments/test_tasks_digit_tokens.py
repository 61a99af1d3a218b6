"""The two tokenizers of digits: what each token reads, and when the decoder sees it."""

import jax
import numpy as np
import pytest
from flax import serialization

from rljax.experiments.papers.tasks import digit_tokens
from rljax.experiments.papers.tasks.digit_tokens import Tokenizer

PICTURES = np.random.default_rng(0).uniform(-1, 1, (5, 64)).astype(np.float32)


@pytest.fixture(scope="module")
def weights():
    """They fit both tokenizers."""
    shapes = jax.eval_shape(Tokenizer(True).init, jax.random.key(0), PICTURES, PICTURES, np.ones(5))
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda like: 0.2 * rng.standard_normal(like.shape, np.float32), shapes)


@pytest.mark.parametrize(("ordered", "counts"), [(True, [8, 7, 5, 2, 1]), (False, [8] * 5)])
def test_the_decoder_loses_sight_of_ordered_tokens_from_the_left_as_the_noise_falls(weights, ordered, counts):
    times = np.float32([1000, 500, 300, 100, 10])  # of 512 tokens, the authors' last index is 511, 412, 284, 96 and 9

    def total(codes):
        return Tokenizer(ordered).apply(weights, codes, PICTURES, times, method="velocity").sum()

    matters = jax.jit(jax.grad(total))(np.ones((5, 8, 2), np.float32)).any(-1)
    assert matters.tolist() == [[False] * (8 - count) + [True] * count for count in counts]


@pytest.mark.parametrize("ordered", [True, False])
def test_a_patch_token_reads_its_own_pixels_and_an_ordered_one_reads_all(weights, ordered):
    def fourth_code(picture):
        return Tokenizer(ordered).apply(weights, picture, method="codes")[0, 3].sum()

    expected = np.full((8, 8), ordered)
    expected[2:4, 4:] = True
    np.testing.assert_array_equal(jax.jit(jax.grad(fourth_code))(PICTURES[:1]).reshape(8, 8) != 0, expected)


def test_only_a_reply_of_eight_letters_is_rewarded_and_it_shows_one_digit(weights, tmp_path):
    (tmp_path / "tokenizer.msgpack").write_bytes(serialization.msgpack_serialize({"ordered": True, "weights": weights}))
    texts = ["ponmabcd"] * 10 + ["abcdefg", "abcdefghi", "abcdefg1", ""]
    for reward in (digit_tokens.likeness, digit_tokens.judged_right):
        scores = reward(texts, [*range(10), 0, 1, 2, 3], folder=str(tmp_path))
        assert sum(scores[:10]) == pytest.approx(1, abs=1e-4) and not any(scores[10:])


def test_no_prompt_is_in_two_splits():
    splits = [("train", False), ("test", False), ("test", True)]
    prompts = [row["prompt"] for split, flag in splits for row in digit_tokens.requests(split, validation=flag)]
    assert len(prompts) == len(set(prompts)) == 1000
