"""The compiled programs of sampling: read the prompts once, then decode rows in a fixed number of slots.

A slot whose row has ended takes the next waiting row, on the device. Every array has a leading axis over lanes, and no
row ever leaves its lane.
"""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rljax import mesh
from rljax.models import attention, delta
from rljax.models.decoder import Decoder, layers_of
from rljax.models.packed import restricted
from rljax.sampling import _cache, _choice, _gpu_attention
from rljax.sampling.guided import Guided

_PREFILL_TOKENS = {"cpu": 1024, "gpu": 16384, "tpu": 8192}  # of one lane at a time


@dataclasses.dataclass(frozen=True)
class Choice:
    """How a token is chosen and when a row ends. Each distinct value is compiled apart."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    stop_ids: tuple[int, ...]


class Prompts(NamedTuple):
    caches: list[_cache.Cache]  # a layer each, over all of the prompt but its last token
    cached: jax.Array  # [D, P]
    last_token: jax.Array  # [D, P] which each row's first step reads, so that the first step is like any other
    keys: jax.Array  # [D, P * G, 2] each row's random key
    rows: jax.Array  # [D] how many rows are real
    choices: Any = None  # [D, P * G, C, T] the replies that a row is held to, as ids plus one and then zeros


class Slots(NamedTuple):
    caches: list[_cache.Cache]
    row: jax.Array  # [D, R]
    token: jax.Array  # [D, R] the next input
    live: jax.Array  # [D, R]


class Written(NamedTuple):
    """The rows so far."""

    tokens: Any  # [D, P * G, T]
    scores: Any  # [D, P * G, T, 3] log-probability as sampled, log-probability before filters, entropy before filters
    lengths: Any  # [D, P * G]
    finished: Any  # [D, P * G]
    started: Any  # [D] how many rows have had a slot


def _on_lanes(tree: Any) -> Any:
    return jax.tree.map(lambda x: mesh.constrain(x, mesh.LANES), tree)


def _cache_on_lanes(tree: Any) -> Any:
    return jax.tree.map(lambda x: mesh.constrain(x, None, mesh.LANES, None, "tp"), tree)


@functools.partial(jax.jit, static_argnames="capacity")
def prefill(model: Decoder | Guided, tokens: jax.Array, counts: jax.Array, capacity: int) -> list[Any]:
    """Each layer's cache [1, D, P, KV, capacity, head_dim], or its state, for prompts [D, P, S] of `counts` [D, P]."""
    lanes, prompts, length = tokens.shape
    size = max(
        n
        for n in range(1, prompts + 1)
        if prompts % n == 0 and (n == 1 or n * length <= _PREFILL_TOKENS[mesh.platform()])
    )

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, window: int | None, sinks: Any, _: None) -> Any:
        return attention.causal(q, k, v, window, sinks), _cache.Cache(k.swapaxes(1, 2), v.swapaxes(1, 2))

    def read(chunk: tuple[jax.Array, jax.Array]) -> list[Any]:
        positions = jnp.broadcast_to(jnp.arange(length), chunk[0].shape)
        return model.hidden(chunk[0], positions, attend, recur=lambda x, _: delta.over_rows(x, None, chunk[1]))[1]

    def in_chunks(x: jax.Array) -> jax.Array:
        return jax.lax.collapse(x.reshape(lanes, -1, size, *x.shape[2:]).swapaxes(0, 1), 1, 3)

    def arrange(x: jax.Array) -> jax.Array:  # from [chunks, layers, D * size, ...]
        return jax.lax.collapse(jnp.moveaxis(x.reshape(*x.shape[:2], lanes, size, *x.shape[3:]), 0, 2), 2, 4)

    caches = jax.tree.map(arrange, jax.lax.map(read, (in_chunks(tokens), in_chunks(counts))))
    return _cache_on_lanes(layers_of(_with_room(caches, capacity), [block.count for block in model.blocks]))


def _with_room(caches: list[Any], capacity: int) -> list[Any]:
    return _cache.over_keys(lambda x: jnp.pad(x, [(0, 0)] * 4 + [(0, capacity - x.shape[4]), (0, 0)]), caches)


def _recur(inputs: delta.Inputs, states: delta.State, counts: jax.Array | None = None) -> tuple[jax.Array, Any]:
    """For `states` [D, R, ...], and inputs [D, R * C, ...] of which each row has `counts` [D, R]."""
    lanes, rows = states.tail.shape[:2]
    mixed, decay, write = (x.reshape(lanes * rows, -1, x.shape[-1]) for x in (inputs.mixed, inputs.decay, inputs.write))
    flat = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), (states, counts))
    out, states = delta.over_rows(dataclasses.replace(inputs, mixed=mixed, decay=decay, write=write), *flat)
    return out.reshape(lanes, -1, *out.shape[2:]), jax.tree.map(lambda x: x.reshape(lanes, rows, *x.shape[1:]), states)


def _where(condition: jax.Array, state: delta.State, other: delta.State | None = None) -> delta.State:
    other = other or jax.tree.map(jnp.zeros_like, state)
    return jax.tree.map(lambda x, y: jnp.where(jnp.expand_dims(condition, range(2, x.ndim)), x, y), state, other)


def _take(caches: Any, index: jax.Array) -> Any:
    """The rows that `index` [D, R] names within each lane."""
    return jax.tree.map(lambda x: jax.vmap(lambda x, index: x[index])(x, index), caches)


@functools.partial(jax.jit, static_argnames="capacity")
def regroup(caches: list[_cache.Cache], sources: jax.Array, capacity: int) -> list[_cache.Cache]:
    """Copies of the caches that `sources` [D, P] names within each lane, with room for `capacity` tokens."""
    return _cache_on_lanes(_with_room(jax.tree.map(lambda x: _take(x[0], sources)[None], caches), capacity))


@functools.partial(jax.jit, donate_argnames="caches")
def extend(
    model: Decoder | Guided, caches: list[_cache.Cache], cached: jax.Array, tokens: jax.Array, counts: jax.Array
) -> list[_cache.Cache]:
    """Reads `counts` [D, P] of the `tokens` [D, P, C] into the caches, after the `cached` [D, P] that they keep.

    A recurrent state cannot be wound back: `cached` must be all that it has read, or 0.
    """
    positions = cached[..., None] + jnp.arange(tokens.shape[-1])

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, window: int | None, sinks: Any, cache: Any) -> Any:
        rows, new = jax.tree.map(lambda x: x.reshape(*tokens.shape, *x.shape[2:]), (q, _cache.Cache(k, v)))
        in_a_lane = functools.partial(_cache.attend_many, window=window, sinks=sinks)
        out, cache = jax.vmap(in_a_lane)(rows, new, cache, positions)
        return out.reshape(q.shape), cache

    def recur(inputs: delta.Inputs, state: delta.State) -> tuple[jax.Array, Any]:
        return _recur(inputs, _where(cached > 0, state), counts)

    sizes = [block.count for block in model.blocks]
    layers = iter(caches)
    stacks = [jax.tree.map(lambda *x: jnp.concatenate(x), *itertools.islice(layers, size)) for size in sizes]
    _, stacks = model.hidden(jax.lax.collapse(tokens, 1), jax.lax.collapse(positions, 1), attend, stacks, recur=recur)
    return _cache_on_lanes(layers_of(stacks, sizes))


@functools.partial(jax.jit, static_argnames=("slots", "length"), keep_unused=True)
def start(prompts: Prompts, slots: int, length: int) -> tuple[Slots, Written]:
    """Empty slots, and room for rows of `length` tokens."""
    lanes, rows, _ = prompts.keys.shape
    room = length if length <= _cache.CHUNK else length + -length % _cache.CHUNK
    caches = _cache.over_keys(
        lambda x: jnp.zeros((1, lanes, slots, x.shape[3], room, x.shape[5]), x.dtype),
        prompts.caches,
        states=lambda x: jnp.zeros((1, lanes, slots, *x.shape[3:]), x.dtype),
    )

    def zeros(dtype: Any, *shape: int) -> jax.Array:
        return _on_lanes(jnp.zeros((lanes, *shape), dtype))

    return (
        Slots(_cache_on_lanes(caches), zeros(int, slots), zeros(int, slots), zeros(bool, slots)),
        Written(
            zeros(int, rows, length), zeros(float, rows, length, 3), zeros(int, rows), zeros(bool, rows), zeros(int)
        ),
    )


@functools.partial(jax.jit, static_argnames="size")
def shrink(slots: Slots, size: int) -> Slots:
    """Keeps `size` slots of each lane, the live ones first."""
    kept = jnp.argsort(~slots.live, axis=1, stable=True)[:, :size]
    caches = jax.tree.map(lambda x: _take(x[0], kept)[None], slots.caches)
    return Slots(_cache_on_lanes(caches), *_on_lanes(_take(slots[1:], kept)))


@functools.partial(jax.jit, static_argnames="choice", donate_argnames=("slots", "written"))
def decode(
    model: Decoder | Guided, prompts: Prompts, slots: Slots, written: Written, floor: Any, steps: Any, choice: Choice
) -> tuple[Slots, Written]:
    """Decodes for at most `steps` steps, or until no row waits and no lane has more than `floor` live ones."""

    def busy(carry: tuple[jax.Array, Slots, Written]) -> jax.Array:
        step, slots, written = carry
        return (step < steps) & ((written.started < prompts.rows) | (slots.live.sum(1) > floor)).any()

    def step(carry: tuple[jax.Array, Slots, Written]) -> tuple[jax.Array, Slots, Written]:
        step, slots, written = carry
        slots, written, seating = jax.vmap(_seat)(prompts._replace(caches=[]), slots._replace(caches=[]), written)

        def attend(q: jax.Array, k: jax.Array, v: jax.Array, window: int | None, sinks: Any, caches: Any) -> Any:
            return _attend(q, _cache.Cache(k, v), caches[0], caches[1], seating, window, sinks)

        prompt = seating.row // seating.slot.shape[-1]
        positions = jnp.take_along_axis(prompts.cached, prompt, 1) + seating.written

        def recur(inputs: delta.Inputs, states: Any) -> tuple[jax.Array, Any]:
            first = _where(positions > 0, _take(states[0], prompt))  # a row begins with a copy of its prompt's state
            return _recur(inputs, _where(seating.written > 0, states[1], first))

        both = list(zip(prompts.caches, carry[1].caches, strict=True))
        inside = jax.tree.map(functools.partial(_for_step, step), model, is_leaf=lambda x: isinstance(x, Decoder))
        hidden, caches = inside.hidden(slots.token, positions, attend, both, recur=recur)

        def peek(guide: Decoder, tokens: jax.Array) -> jax.Array:
            """The guide's hidden states if `tokens` [D, R] came next. Its caches are the last, and stay as they are."""

            def attend(q: jax.Array, k: jax.Array, v: jax.Array, window: int | None, sinks: Any, caches: Any) -> Any:
                plain = jax.vmap(functools.partial(_cache.attend, window=window, sinks=sinks))
                prompt, own = caches
                return plain(q, _cache.Cache(k, v), prompt, own, seating._replace(written=seating.written + 1))[0], None

            roomy = _cache.over_keys(_cache.with_room_for_one_more, caches)
            both = list(zip(prompts.caches, roomy, strict=True))[-len(guide.blocks) :]
            return guide.hidden(tokens, positions + 1, attend, both, recur=lambda x, states: _recur(x, states[1]))[0]

        choose = functools.partial(_choose, choice, model if isinstance(model, Guided) else None)
        peeks: Any = [peek] if isinstance(model, Guided) else []
        extend = jax.vmap(functools.partial(_extend, choose, choice.stop_ids))
        logits = inside.logits(hidden, *peeks)
        slots, written = extend(logits, prompts.keys, prompts.choices, slots, written)
        return step + 1, _on_lanes(slots)._replace(caches=_cache_on_lanes(caches)), _on_lanes(written)

    slots = slots._replace(live=slots.live & ~jnp.take_along_axis(written.finished, slots.row, 1))  # by a stop string
    return jax.lax.while_loop(busy, step, (jnp.int32(0), slots, written))[1:]


def _for_step(step: jax.Array, model: Any) -> Any:
    """Weights that must be widened or cut from their stack are tied to the step, or all would be, before the loop."""
    if not isinstance(model, Decoder):
        return model
    stacked = any(block.count > 1 for block in model.blocks)
    if stacked or model.frozen_dtype or (mesh.platform() == "cpu" and model.dtype != jnp.float32):
        model, _ = jax.lax.optimization_barrier((model, step))
    return model.unrolled(join=False) if stacked else model


def _attend(
    q: jax.Array, new: Any, prompt: Any, own: Any, seating: Any, window: int | None, sinks: jax.Array | None
) -> tuple[jax.Array, Any]:
    if not (attention.recent_gpu() and _gpu_attention.suits(q, own)):
        return jax.vmap(functools.partial(_cache.attend, window=window, sinks=sinks))(q, new, prompt, own, seating)

    def kernel(sinks: jax.Array | None, *arrays: Any) -> tuple[jax.Array, Any]:
        return jax.vmap(functools.partial(_gpu_attention.attend, window=window, sinks=sinks))(*arrays)

    # A kernel is opaque to the compiler, so each device is handed its own lane and heads.
    heads = mesh.spec(jax.sharding.get_abstract_mesh(), own.keys.shape, (mesh.LANES, None, "tp"))
    specs = (jax.P(heads[2]), heads, heads, heads, heads, jax.P(mesh.LANES))
    return jax.shard_map(kernel, in_specs=specs, out_specs=heads, check_vma=False)(sinks, q, new, prompt, own, seating)


def _seat(prompts: Prompts, slots: Slots, written: Written) -> tuple[Slots, Written, _cache.Seating]:
    """Gives one lane's free slots to the next waiting rows."""
    rows = len(written.lengths)
    count = len(prompts.cached)
    candidate = written.started + jnp.cumsum(~slots.live) - 1
    fresh = ~slots.live & (candidate < prompts.rows)
    row = jnp.where(fresh, candidate, slots.row)
    live = slots.live | fresh
    token = jnp.where(fresh, prompts.last_token[row // (rows // count)], slots.token)
    slot = jnp.zeros(rows, int).at[jnp.where(live, row, rows)].set(jnp.arange(len(row)), mode="drop")
    seating = _cache.Seating(
        row, jnp.where(live, written.lengths[row], 0), live, slot.reshape(count, -1), prompts.cached
    )
    return Slots([], row, token, live), written._replace(started=written.started + fresh.sum()), seating


def _extend(
    choose: Any, stop_ids: tuple[int, ...], logits: Any, keys: jax.Array, choices: Any, slots: Slots, written: Written
) -> tuple[Slots, Written]:
    """Adds a token to each of one lane's live rows."""
    position = written.lengths[slots.row]
    allowed = None if choices is None else jax.vmap(_next)(choices[slots.row], written.tokens[slots.row], position)
    token, scores = jax.vmap(choose)(keys[slots.row], position, logits, allowed)
    stopped = jnp.isin(token, jnp.asarray(stop_ids, int))
    row = jnp.where(slots.live, slots.row, len(written.lengths))
    written = written._replace(
        tokens=written.tokens.at[row, position].set(token, mode="drop"),
        scores=written.scores.at[row, position].set(scores, mode="drop"),
        lengths=written.lengths.at[row].set(position + 1, mode="drop"),
        finished=written.finished.at[row].set(stopped, mode="drop"),
    )
    return slots._replace(token=token, live=slots.live & ~stopped & (position + 1 < written.tokens.shape[1])), written


def _next(choices: jax.Array, tokens: jax.Array, position: jax.Array) -> jax.Array:
    """[C]: how each of the choices [C, T] goes on, or zero if the `tokens` so far have left it."""
    followed = ((choices == tokens + 1) | (jnp.arange(len(tokens)) >= position)).all(-1)
    return choices[:, position] * followed


def _choose(choice: Choice, guided: Any, key: Any, position: Any, logits: Any, allowed: Any) -> tuple[jax.Array, ...]:
    logits = jax.tree.map(lambda x: x / (choice.temperature or 1.0), logits)
    guide = (
        None if not guided else logits[1] if guided.read or guided.ahead else restricted(logits[1], allowed)
    )  # as in training
    logits = restricted(logits[0] if guided else logits, allowed)
    steered = restricted(guided.steer(logits, guide), allowed) if guided else logits
    if choice.temperature:
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position)
        filtered = _choice.filter_logits(steered, top_k=choice.top_k, top_p=choice.top_p, min_p=choice.min_p)
        token, logprob = _choice.draw(key, filtered)
    else:
        token = jnp.argmax(steered)
        logprob = jnp.float32(0)
    return token, jnp.stack([logprob, *_choice.logprob_and_entropy(logits, token)])
