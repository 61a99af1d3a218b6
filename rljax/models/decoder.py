"""The decoder: embeddings, stacks of like layers, and the output head.

How tokens see each other is the caller's business. It passes `attend`, so that plain rows, packed groups and cached
decoding all run the same layers.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from rljax import mesh
from rljax.errors import require, unknown
from rljax.models import _quantized, attention, blocked, delta
from rljax.models._layers import Linear, Norm, Parallel, Shape, param
from rljax.models._rotary import rotation
from rljax.models.architecture import Architecture
from rljax.models.block import Attend, Block, Flow
from rljax.models.product import project

_FROZEN_DTYPES = ("bfloat16", *_quantized.STORED)
# What the backward pass keeps of a layer. The rest is computed again.
_KEPT = {
    "products": jax.checkpoint_policies.save_from_both_policies(
        jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
        jax.checkpoint_policies.save_only_these_names(blocked.KEPT),
    ),
    "inputs": jax.checkpoint_policies.nothing_saveable,
}


class LayerInputs(nnx.Module):
    """Gemma 4's further embedding of a token for each layer."""

    def __init__(self, a: Architecture):
        self.table = param((), (a.vocab_size, len(a.layers) * a.layer_inputs), ("tp", "fsdp"))
        self.projection = param((), (len(a.layers) * a.layer_inputs, a.width), ("tp", "fsdp"))
        self.norm = Norm((), a.layer_inputs, a)

    def __call__(self, tokens: jax.Array, x: jax.Array) -> jax.Array:
        """[layers, B, T, width], from tokens and their embeddings."""
        shape = (*tokens.shape, -1, self.norm.scale.shape[0])
        looked_up = self.table[...][tokens].astype(x.dtype).reshape(shape) * shape[-1] ** 0.5
        projected = self.norm(project(x, self.projection[...]).reshape(shape) * x.shape[-1] ** -0.5)
        return jnp.moveaxis((looked_up + projected) * 0.5**0.5, 2, 0)


class Decoder(nnx.Module):
    """A causal language model; or a reward model, whose logits are for its labels. `models.load` gives either.

    Call it on tokens [B, T] for float32 logits [B, T, V].
    """

    def __init__(
        self,
        architecture: Architecture,
        dtype: DTypeLike,
        lora_rank: int = 0,
        lora_alpha: float = 0.0,
        lora_targets: Sequence[str] = (),
        frozen_dtype: str = "",
    ):
        require(lora_rank >= 0, f"lora_rank must be 0 or more, not {lora_rank}.")
        if frozen_dtype not in ("", *_FROZEN_DTYPES):
            raise unknown("frozen_dtype", frozen_dtype, _FROZEN_DTYPES)
        require(lora_rank or not (frozen_dtype or lora_targets), "frozen_dtype and lora_targets need a lora_rank.")
        a = self.architecture = architecture
        self.dtype = jnp.dtype(dtype)
        self.frozen_dtype = frozen_dtype
        self.lora_rank = lora_rank
        self.lora_scale = lora_alpha / lora_rank if lora_rank and lora_alpha else 1.0
        table: tuple[Shape, Shape, Any] = ((), (a.vocab_size, a.width), ("tp", "fsdp"))
        self.embedding = param(*table)
        self.head = (
            nnx.data(None) if a.tied else param(*(((), (a.labels, a.width), (None, None)) if a.labels else table))
        )
        self.positions = param((), (a.max_positions, a.width), (None, "fsdp")) if a.gpt2 else nnx.data(None)
        runs = [(kind, len(list(run))) for kind, run in itertools.groupby(a.layers)]
        self.blocks = nnx.List([Block(a, kind, count) for kind, count in runs])
        self.layer_inputs = LayerInputs(a) if a.layer_inputs else nnx.data(None)
        self.norm = Norm((), a.width, a)
        if lora_rank:
            self._add_adapters(lora_targets)

    def _add_adapters(self, targets: Sequence[str]) -> None:
        """`targets` are the last parts of Hugging Face's names. Experts get none."""
        found = [(path, x) for block in self.blocks for path, x in nnx.iter_modules(block) if isinstance(x, Linear)]
        names = self.architecture.family.names
        known = [(names["/".join(path)].rpartition(".")[2], x) for path, x in found if path[0] != "experts"]
        for target in sorted(set(targets) - dict(known).keys()):
            raise unknown("LoRA target", target, dict(known))
        for name, linear in known:
            if name in targets or not targets:
                linear.adapt(self.lora_rank, self.lora_scale)
        for _, linear in found if self.frozen_dtype else ():
            linear.narrow(self.frozen_dtype)

    def trains(self, name: str) -> bool:
        """Whether the weight of this name is trained. Under LoRA, only adapters and a reward model's head are."""
        if name.endswith("layer_scalar"):  # transformers does not train it either
            return False
        if not self.lora_rank:
            return True
        return is_adapter(name) or (name == "head" and self.architecture.labels > 0)

    def __call__(self, tokens: ArrayLike, mask: ArrayLike | None = None) -> jax.Array:
        """Float32 logits [B, T, V] for tokens [B, T]. `mask` is false on padding, which may lie on either side."""
        a = self.architecture
        tokens = jnp.asarray(tokens)
        mask = jnp.ones(tokens.shape, bool) if mask is None else jnp.asarray(mask, bool)
        require(tokens.ndim == 2, f"The model takes tokens of shape [batch, length], not {tokens.shape}.")
        require(not a.gpt2 or tokens.shape[1] <= a.max_positions, f"The model has only {a.max_positions} positions.")
        # JAX would read the nearest row of the embedding for an id outside it.
        outside = (mask & ((tokens < 0) | (tokens >= a.vocab_size))).any()
        require(isinstance(outside, jax.core.Tracer) or not outside, f"Token ids must lie below {a.vocab_size}.")
        return _plain_logits(self, tokens, mask)

    def hidden(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        attend: Attend,
        caches: Sequence[Any] | None = None,
        keep: str | None = None,
        recur: delta.Recur = lambda inputs, _: (delta.over_rows(inputs)[0], None),
        lengths: jax.Array | None = None,
    ) -> tuple[jax.Array, list[Any]]:
        """The last hidden states [B, T, W] for tokens [B, T] or embeddings [B, T, W], and each block's cache.

        `attend` and `recur` say which tokens see which, for layers with attention and for recurrent ones.
        `keep` names what a backward pass stores of each layer: its "products", or only its "inputs".
        `lengths` [B] is for LongRoPE, and only rows that may be longer than `max_positions` need it.
        """
        x = (tokens if tokens.ndim == 3 else self.embedding[...][tokens]).astype(self.dtype)
        x *= jnp.asarray(self.architecture.embedding_scale, x.dtype)
        if self.positions is not None:
            x += self.positions[...][positions].astype(self.dtype)
        x = mesh.constrain(x, mesh.LANES)
        ropes = dict.fromkeys(kind.rope for kind in self.architecture.layers)
        turns = {rope: rotation(positions, rope, lengths) for rope in ropes}
        inputs = None if self.layer_inputs is None else self.layer_inputs(tokens, x)

        @jax.jit  # so that like layers are traced once, even when unrolled
        def layer(flow: Flow, each: tuple[Block, Any, Any]) -> tuple[Flow, Any]:
            block, own_input, cache = each
            return block(flow, own_input, turns[block.kind.rope], attend, recur, cache)

        flow = Flow(x, {})
        new_caches = []
        for block, cache in zip(self.blocks, caches or [None] * len(self.blocks), strict=True):
            run = jax.checkpoint(layer, policy=_KEPT[keep], prevent_cse=block.count == 1) if keep else layer
            own, inputs = (None, None) if inputs is None else jnp.split(inputs, [block.count])
            if block.count > 1:
                flow, cache = jax.lax.scan(run, flow, (block, own, cache))
            else:
                flow, cache = run(flow, jax.tree.map(lambda leaf: leaf.reshape(leaf.shape[1:]), (block, own, cache)))
                cache = jax.tree.map(lambda leaf: leaf[None], cache)
            new_caches.append(cache)
        return self.norm(flow.x), new_caches

    def output_table(self) -> jax.Array:
        """The head's matrix, gathered. Left to itself, the compiler would gather every lane's logits instead."""
        table = (self.embedding if self.head is None else self.head)[...]
        return mesh.constrain(table.astype(self.dtype), "tp", None)

    def logits(self, hidden: jax.Array, table: jax.Array | None = None) -> jax.Array:
        """Float32 logits [B, T, V] for hidden states [B, T, W]. A loop passes `output_table()`, to gather it once."""
        logits = project(hidden, self.output_table() if table is None else table, jnp.float32)
        logits = mesh.constrain(logits, mesh.LANES, None, "tp")
        cap = self.architecture.logit_cap
        return cap * jnp.tanh(logits / cap) if cap else logits

    def scores(self, hidden: jax.Array) -> jax.Array:
        """A reward model's float32 score [B, T] of the text up to each token. Of two labels, the second's log-odds."""
        logits = project(hidden.astype(jnp.float32), self.head[...].astype(jnp.float32))
        return logits[..., 1] - logits[..., 0] if self.architecture.labels == 2 else logits[..., 0]

    def unrolled(self, join: bool) -> "Decoder":
        """The same function, laid out for decoding: a block for each layer, and matrices in the compute type.

        A scan would copy each layer's weights out of the stack for every token. `join` fuses parallel projections.
        """

        def cast(weight: nnx.Param) -> nnx.Param:
            return weight if weight.stored else weight.replace(weight[...].astype(self.dtype))

        model = jax.tree.map(cast, self, is_leaf=lambda x: isinstance(x, nnx.Param))
        model.blocks = nnx.List(layers_of(model.blocks, [block.count for block in model.blocks]))
        for _, module in list(nnx.iter_modules(model)) if join else ():
            if isinstance(module, Parallel):
                module.join()
        return model


def is_adapter(name: str) -> bool:
    """Whether the weight of this name is a LoRA factor."""
    return name.endswith(("/lora_a", "/lora_b"))


def layers_of(stacks: Sequence[Any], counts: Sequence[int]) -> list[Any]:
    """Cuts pytrees that are stacked over layers into stacks of one."""
    return [
        jax.tree.map(lambda leaf, i=i: leaf[i : i + 1], stack)
        for stack, count in zip(stacks, counts, strict=True)
        for i in range(count)
    ]


@jax.jit
def _plain_logits(model: Decoder, tokens: jax.Array, mask: jax.Array) -> jax.Array:
    # With the real tokens moved to the front, causality alone hides the padding, and positions count real tokens.
    order = jnp.argsort(~mask, axis=-1, stable=True)
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    hidden, _ = model.hidden(
        jnp.take_along_axis(jnp.where(mask, tokens, 0), order, -1),
        positions,
        lambda q, k, v, window, sinks, _: (attention.causal(q, k, v, window, sinks), None),
        lengths=mask.sum(-1),
    )
    return model.logits(jnp.take_along_axis(hidden, jnp.argsort(order, axis=-1)[..., None], 1))
