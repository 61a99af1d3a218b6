"""Losses, and the weights that add them up. Pure array functions."""

from rljax.losses._clipping import ppo_clip, reinforce, value_clip
from rljax.losses._importance import effective_sample_size, importance_weights
from rljax.losses._kl import entropy_bonus, kl
from rljax.losses._weights import constant_length, pair_mean, prompt_mean, sequence_mean, sequence_sum, token_mean
from rljax.losses.preference import dpo

__all__ = [
    "constant_length", "dpo", "effective_sample_size", "entropy_bonus", "importance_weights", "kl", "pair_mean",
    "ppo_clip", "prompt_mean", "reinforce", "sequence_mean", "sequence_sum", "token_mean", "value_clip",
]  # fmt: skip
