"""Small Flax modules such as a user might bring, for a vocabulary of 8."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

VOCABULARY = 8


class Recurrent(nnx.Module):
    """An NNX recurrent network with dropout, batch statistics and a tied head."""

    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.embed = nnx.Embed(VOCABULARY, 16, rngs=rngs)
        self.mix = nnx.Linear(16, 16, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.norm = nnx.BatchNorm(16, rngs=rngs)
        self.table = self.embed.embedding

    def cell(self, state, tokens):
        return jnp.tanh(self.mix(state) + 3 * self.embed(tokens))

    def states(self, tokens):
        def step(state, tokens):
            state = self.cell(state, tokens)
            return state, state

        return jax.lax.scan(step, jnp.zeros((len(tokens), 16)), tokens.T)[1].swapaxes(0, 1)

    def head(self, states):
        return self.norm(self.dropout(states)) @ self.table[...].T / 2

    def __call__(self, tokens):
        return self.head(self.states(tokens))


class CachedRecurrent(Recurrent):
    def init_cache(self, batch, length):
        return jnp.zeros((batch, 16))

    def decode(self, tokens, positions, cache):
        state = self.cell(cache, tokens)
        return self.head(state), state


class Attention(nn.Module):
    """A Linen layer of attention, with learned positions and features of its own."""

    max_positions: int = 40
    causal: bool = True

    def setup(self):
        self.embed = nn.Embed(VOCABULARY, 16, embedding_init=nn.initializers.normal(1))
        self.place = nn.Embed(self.max_positions, 16, embedding_init=nn.initializers.normal(1))
        self.out = nn.Dense(VOCABULARY, kernel_init=nn.with_partitioning(nn.initializers.normal(0.1), ("tp", "fsdp")))

    def attend(self, queries, keys, seen):
        scores = jnp.where(seen, queries @ keys.swapaxes(1, 2) / 32, -1e9)
        return queries + jax.nn.softmax(scores) @ keys

    def features(self, tokens):
        length = tokens.shape[1]
        assert length <= self.max_positions
        inputs = self.embed(tokens) + self.place(jnp.arange(length))
        return self.attend(inputs, inputs, jnp.tri(length, dtype=bool) | (not self.causal))

    def logits(self, features):
        return self.out(features)

    def __call__(self, tokens):
        return self.logits(self.features(tokens))


class CachedAttention(Attention):
    def init_cache(self, batch, length):
        return {"keys": jnp.zeros((batch, length, 16))}

    def decode(self, tokens, positions, cache):
        inputs = self.embed(tokens) + self.place(positions)
        keys = cache["keys"].at[jnp.arange(len(tokens)), positions].set(inputs)
        seen = jnp.arange(keys.shape[1]) <= positions[:, None, None]
        return self.attend(inputs[:, None], keys, seen)[:, 0], {"keys": keys}
