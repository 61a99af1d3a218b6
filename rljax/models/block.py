"""One layer of the decoder. The architecture says which of its parts there are."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from rljax import mesh
from rljax.models._experts import Experts
from rljax.models._layers import Linear, Norm, Parallel, exact, normalised, param
from rljax.models._rotary import Turn, rotate, rotate_queries
from rljax.models.architecture import Architecture, LayerKind
from rljax.models.delta import DeltaNet, Recur
from rljax.models.product import project

# (queries, keys, values, the layer's window, its sinks [H] or None, its cache) -> (output, the layer's new cache)
Attend = Callable[[jax.Array, jax.Array, jax.Array, int | None, Any, Any], tuple[jax.Array, Any]]

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
}


class Flow(NamedTuple):
    """What passes from layer to layer."""

    x: jax.Array
    lent: dict[str, tuple[jax.Array, jax.Array]]  # keys and values, by window


class Block(nnx.Module):
    """`count` consecutive layers of one kind. Every parameter has a leading axis over them."""

    def __init__(self, architecture: Architecture, kind: LayerKind, count: int):
        a = architecture
        lead = (count,)
        self.architecture = a
        self.kind = kind

        def widen(size: int, bias: bool = False) -> Linear:
            return Linear(lead, (size, a.width), ("tp", "fsdp"), bias)

        def narrow(size: int, bias: bool = False) -> Linear:
            return Linear(lead, (a.width, size), ("fsdp", "tp"), bias)

        def norm(width: int = a.width) -> Norm:
            return Norm(lead, width, a)

        def head_norm(heads: int) -> Norm:
            return norm(heads * kind.head_dim if a.qk_norm_across_heads else kind.head_dim)

        if a.pre_norms:
            self.attention_norm = norm()
            self.mlp_norm = norm()
        if kind.recurrence:
            self.delta = DeltaNet(lead, a, kind.recurrence)
        else:
            heads = dict(q=a.heads * (1 + a.gated_attention), k=kind.kv_heads, v=kind.kv_heads)
            own = "q" if kind.borrows else "qk" if kind.keys_as_values else "qkv"
            self.qkv = Parallel(**{name: widen(heads[name] * kind.head_dim, a.qkv_bias) for name in own})
            self.out = narrow(a.heads * kind.head_dim, a.out_bias)
            self.q_norm = head_norm(a.heads) if a.qk_norm else nnx.data(None)
            self.k_norm = head_norm(kind.kv_heads) if a.qk_norm and not kind.borrows else nnx.data(None)
            if a.sinks:
                self.sink_bias = exact(lead, a.heads, 0.0)  # named as a bias, so that weight decay leaves it alone
        if kind.mlp_width:
            self.mlp = Parallel(**{name: widen(kind.mlp_width, a.mlp_bias) for name in ["gate", "up"][a.gpt2 :]})
            self.down = narrow(kind.mlp_width, a.mlp_bias)
        if kind.mixture:
            self.experts = Experts(lead, a, kind.mixture)
        if kind.mixture and a.post_norms:
            self.dense_norm = norm()
            self.experts_in_norm = norm()
            self.experts_out_norm = norm()
        elif kind.mixture and kind.mlp_width:
            self.mlp_share = param(lead, (1, a.width), (None, None))
        if a.post_norms:
            self.out_norm = norm()
            self.down_norm = norm()
        if a.layer_inputs:
            self.input_gate = widen(a.layer_inputs)
            self.input_out = narrow(a.layer_inputs)
            self.input_norm = norm()
        if a.layer_scalars:
            self.layer_scalar = exact(lead, 1, 1.0)

    @property
    def count(self) -> int:
        norm = self.mlp_norm if self.architecture.pre_norms else self.down_norm
        return norm.scale.shape[0]

    def __call__(
        self, flow: Flow, own_input: Any, turn: Turn | None, attend: Attend, recur: Recur, cache: Any
    ) -> tuple[Flow, Any]:
        """Runs one layer, so the leading axis must have been indexed away."""
        a = self.architecture
        (x, lent) = flow
        normed = self.attention_norm(x) if a.pre_norms else x
        if self.kind.recurrence:
            y, cache = self.delta(normed, recur, cache)
        else:
            y, cache, lent = self._attention(normed, lent, turn, attend, cache)
        x = mesh.constrain(x + (self.out_norm(y) if a.post_norms else y), mesh.LANES)
        y = self._feed_forward(x)
        x += self.down_norm(y) if a.post_norms else y
        if a.layer_inputs:
            x += self.input_norm(self.input_out(_ACTIVATIONS[a.activation](self.input_gate(x)) * own_input))
        if a.layer_scalars:
            x = (x * self.layer_scalar[...]).astype(x.dtype)
        return Flow(mesh.constrain(x, mesh.LANES), lent), cache

    def _attention(
        self, x: jax.Array, lent: Any, turn: Turn | None, attend: Attend, cache: Any
    ) -> tuple[jax.Array, Any, Any]:
        a = self.architecture
        kind = self.kind
        projected = self.qkv(x)
        if a.qk_norm_across_heads:
            projected = [self.q_norm(projected[0]), self.k_norm(projected[1]), projected[2]]
        norm_each_head = a.qk_norm and not a.qk_norm_across_heads
        q, *rest = (y.reshape(*x.shape[:2], -1, kind.head_dim) for y in projected)
        q, gate = (q[:, :, ::2], q[:, :, 1::2]) if a.gated_attention else (q, None)
        rest = [jnp.repeat(y, mesh.kv_copies(a.heads, kind.kv_heads), axis=2) for y in rest]
        q, *rest = (mesh.constrain(y, mesh.LANES, None, "tp") for y in (q, *rest))
        if kind.borrows:
            k, v = lent[str(kind.window)]
        else:
            k = rotate(self.k_norm(rest[0]) if norm_each_head else rest[0], turn)
            v = normalised(rest[-1], a.norm_eps).astype(x.dtype) if a.value_norm else rest[-1]
        q = rotate_queries(self.q_norm(q) if norm_each_head else q, turn, a.attention_scale)
        sinks = self.sink_bias[...] if a.sinks else None
        y, cache = attend(q, k, v, kind.window, sinks, cache)
        y = self.out((y if gate is None else y * jax.nn.sigmoid(gate)).reshape(*x.shape[:2], -1))
        return y, cache, lent | {str(kind.window): (k, v)} if kind.lends else lent

    def _feed_forward(self, x: jax.Array) -> jax.Array:
        activation = _ACTIVATIONS[self.architecture.activation]
        normed = self.mlp_norm(x) if self.architecture.pre_norms else x
        if not self.kind.mlp_width:
            return self.experts(normed, normed, activation)
        gate, *up = (mesh.constrain(y, mesh.LANES, None, "tp") for y in self.mlp(normed))
        y = self.down(activation(gate) * up[0] if up else activation(gate))
        if not self.kind.mixture:
            return y
        if self.architecture.post_norms:
            return self.dense_norm(y) + self.experts_out_norm(self.experts(self.experts_in_norm(x), x, activation))
        return jax.nn.sigmoid(project(normed, self.mlp_share[...])) * y + self.experts(normed, normed, activation)
