"""Loss weights that count only some of a batch's tokens. `mask` and the float32 weights always have the same shape."""

import chex
from jax import Array

from rljax.advantages import turn_ends, turn_starts
from rljax.losses._weights import prompt_mean, sequence_mean, token_mean


def sampled_sequence_mean(mask: Array, given: Array) -> Array:
    """`sequence_mean` over the tokens that the policy sampled, and not those `given` to it. Both are [..., T].

    Example:
      >>> print(sampled_sequence_mean(jnp.ones(3, bool), jnp.array([True, False, False])))
      [0. 0.5 0.5]
    """
    return sequence_mean(mask & ~given)


def given_sequence_mean(mask: Array, given: Array) -> Array:
    """`sequence_mean` over the tokens that were `given` to the policy, such as a hint. Both are [..., T].

    Example:
      >>> print(given_sequence_mean(jnp.ones(3, bool), jnp.array([True, False, False])))
      [1. 0. 0.]
    """
    return sequence_mean(mask & given)


def chord_policy_weights(mask: Array, given: Array, mu: Array) -> Array:
    """CHORD's weights for the RL loss: `1 - mu`, shared equally among the sampled tokens.

    "On-Policy RL Meets Off-Policy Experts". `mask` and `given` are [..., T], and `mu` is from `chord_schedule`.

    Example:
      >>> print(chord_policy_weights(jnp.ones(3, bool), jnp.array([True, False, False]), 0.2))
      [0. 0.4 0.4]
    """
    return (1 - mu) * token_mean(mask & ~given)


def chord_imitation_weights(mask: Array, given: Array, mu: Array) -> Array:
    """CHORD's weights for the imitation loss: `mu`, shared equally among the expert's tokens, which are `given`.

    "On-Policy RL Meets Off-Policy Experts". `mask` and `given` are [..., T], and `mu` is from `chord_schedule`.

    Example:
      >>> print(chord_imitation_weights(jnp.ones(3, bool), jnp.array([True, False, False]), 0.2))
      [0.2 0. 0.]
    """
    return mu * token_mean(mask & given)


def preferred_token_mean(mask: Array, beats: Array) -> Array:
    """`token_mean` over the responses that win a comparison and lose none. `mask` is [..., G, T], `beats` [..., G, G].

    Example:
      >>> print(preferred_token_mean(jnp.ones((2, 2), bool), jnp.array([[False, True], [False, False]])))
      [[0.5 0.5] [0. 0.]]
    """
    wins = beats.any(-1)
    loses = beats.any(-2)
    return token_mean(mask & (wins & ~loses)[..., None])


def correct_token_mean(mask: Array, correct: Array) -> Array:
    """`token_mean` over the correct responses. `mask` is [..., T], and `correct` is [...].

    Example:
      >>> print(correct_token_mean(jnp.ones((2, 2), bool), jnp.array([False, True])))
      [[0. 0.] [0.5 0.5]]
    """
    return token_mean(mask & correct[..., None])


def unlikely_token_mean(mask: Array, unlikely: Array) -> Array:
    """SPO's probability mask: `token_mean` over the tokens that were `unlikely` when sampled. Both are [..., T].

    "Segment Policy Optimization", arXiv:2505.23564.

    Example:
      >>> print(unlikely_token_mean(jnp.ones(3, bool), jnp.array([0.3, 0.99, 0.6]) < 0.9))
      [0.5 0. 0.5]
    """
    return token_mean(mask & unlikely)


def labelled_step_mean(mask: Array, has_label: Array) -> Array:
    """Weights under which every labelled step counts the same. `has_label` [..., T] marks their last tokens.

    Example:
      >>> print(labelled_step_mean(jnp.ones(4, bool), jnp.array([False, True, False, True])))
      [0. 0.5 0. 0.5]
    """
    return token_mean(mask & has_label)


def chosen_prompt_mean(mask: Array, chosen: Array) -> Array:
    """`prompt_mean` over the `chosen` prompts. `mask` is [P, G, T], and `chosen` is [P].

    Example:
      >>> print(chosen_prompt_mean(jnp.ones((2, 1, 2), bool), jnp.array([True, False])))
      [[[0.5 0.5]] [[0. 0.]]]
    """
    chex.assert_rank([mask, chosen], [3, 1])
    return prompt_mean(mask & chosen[:, None, None])


def turn_mean(mask: Array, turn_ids: Array) -> Array:
    """Weights for a mean over each episode's turns, and then over episodes. Both inputs are [..., T].

    A turn's weight lies on its last token, so they suit a loss that is the same throughout a turn, such as `turn_clip`.

    Example:
      >>> print(turn_mean(jnp.ones(3, bool), jnp.array([0, 0, 1])))
      [0. 0.5 0.5]
    """
    return sequence_mean(turn_ends(mask, turn_ids))


def turn_start_mean(mask: Array, turn_ids: Array) -> Array:
    """`token_mean` over each turn's first token, where a turn-level critic's value is read. Both are [..., T].

    Example:
      >>> print(turn_start_mean(jnp.ones(3, bool), jnp.array([0, 0, 1])))
      [0.5 0. 0.5]
    """
    return token_mean(turn_starts(mask, turn_ids))
