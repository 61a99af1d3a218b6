"""Running groups of responses with each prompt computed once and no work spent on padding.

A lane's prompts and responses lie end to end in one stream of tokens, which is all that the dense layers see. For
attention, each block of queries gathers its context from the stream: its prompt, then its own response. Gradients add
up through those gathers, so the prompt is shared in the backward pass too. An episode's response may hold several
contexts, each of which sees only the prompt and itself.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rljax.models import attention, blocked, delta
from rljax.models.blocked import take
from rljax.models.decoder import Decoder

RULED_OUT = -1e9  # the logit of a token that is not allowed; finite, so that entropies and divergences are


class Group(NamedTuple):
    """A prompt and responses to it, each without padding."""

    prompt: np.ndarray
    responses: Sequence[np.ndarray]
    cuts: Sequence[Sequence[int]] = ()  # of each episode: where its contexts begin, and then its length
    read: Sequence[np.ndarray] = ()  # of each episode: the places of the tokens that need outputs
    allowed: Sequence[np.ndarray] = ()  # of each episode: [T, C], as `restricted` takes it


class Sizes(NamedTuple):
    """The static shape of a packed lane. One program is compiled for each."""

    tokens: int
    response_tokens: int
    rows: int
    blocks: int
    block_length: int
    context: int
    chunks: int = 0  # for recurrent layers


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """D lanes of N tokens, up to M of them responses. An index beyond its array means "nothing"."""

    tokens: Any  # [D, N]
    positions: Any  # [D, N]
    queries: Any  # [D, blocks, block_length] into N
    contexts: Any  # [D, blocks, context] into N
    outputs: Any  # [D, N] into blocks * block_length
    targets: Any  # [D, M] the responses' tokens
    previous: Any  # [D, M] into N: the token whose hidden state predicts this one
    places: Any  # [D, M] into N: the token itself
    rows: Any  # [D, rows, T] into M
    allowed: Any = None  # [D, M, C], if some replies were held to an environment's choices
    chunks: Any = None  # `delta.Chunks`, for a model with recurrent layers


def bucket(n: int, steps: int = 1, least: int = 1) -> int:
    """Rounds up to one of `steps` sizes for each doubling, so that the number of shapes stays small."""
    unit = max(2 ** max(n - 1, 1).bit_length() // (2 * steps), least)
    return max(math.ceil(n / unit), 1) * unit


def coarse(n: int, least: int) -> int:
    """Rounds up to `least` times a power of four. For a small model, padding costs less than compiling does."""
    return least if n <= least else coarse(n, 4 * least)


def sizes_for(model: Decoder, lanes: Sequence[Sequence[Group]]) -> Sizes:
    """Bucketed sizes that hold each of `lanes`."""
    lanes = [lane for lane in lanes if lane]
    return with_chunks((_sizes_for_episodes if lanes[0][0].cuts else _sizes_for_responses)(model, lanes), model, lanes)


def with_chunks(sizes: Sizes, model: Decoder, lanes: Sequence[Sequence[Group]]) -> Sizes:
    """With room for what recurrent layers read. Each prompt and context may end in a chunk that is part empty."""
    if not model.architecture.recurrent:
        return sizes
    spans = max(sum(1 + (sum(len(x) - 1 for x in g.cuts) or len(g.responses)) for g in lane) for lane in lanes)
    return sizes._replace(chunks=sizes.tokens // min(sizes.block_length, delta.CHUNK) + bucket(spans, 2))


def _sizes_for_responses(model: Decoder, lanes: Sequence[Sequence[Group]]) -> Sizes:
    a = model.architecture
    groups = [group for lane in lanes for group in lane]
    longest = max(len(response) for group in groups for response in group.responses)
    context = max(len(group.prompt) + len(response) for group in groups for response in group.responses)
    steps, least = (2, 64) if a.small else (8, 32)

    def most(count: Callable[[Group], int]) -> int:
        return max(sum(map(count, lane)) for lane in lanes)

    rows = most(lambda group: len(group.responses))
    tokens = bucket(most(lambda group: len(group.prompt) + sum(map(len, group.responses))), steps, least)
    responses = min(bucket(most(lambda group: sum(map(len, group.responses))), 2, least), tokens)
    if attention.has_kernel(model.dtype, a.head_dim, a.sinks):
        length = context = bucket(context, 2, attention.TILE)
        blocks = rows = bucket(rows, 2)
    elif a.small and context <= 32 and rows == most(lambda _: 1):  # no prompt is shared, so each row is one block
        length = context = bucket(context, 1, 8)
        blocks = rows = bucket(rows, 2, 16)
    else:  # unused blocks and context cost next to nothing, so these sizes are generous
        length = min(bucket(longest, 1, 8), blocked.BLOCK)
        rows = bucket(rows, 1, 16)
        context = bucket(context, 1, 16) if context <= 128 else bucket(tokens)
        blocks = math.ceil(tokens / length) + rows + bucket(most(lambda _: 1), 1, rows // 2)
    return Sizes(tokens, responses, rows, blocks, length, context)


def _sizes_for_episodes(model: Decoder, lanes: Sequence[Sequence[Group]]) -> Sizes:
    """Counts are bucketed as shares of the tokens, which change far less in a run than the counts do."""
    a = model.architecture
    spans = [(len(g.prompt), int(np.diff(cuts).max())) for lane in lanes for g in lane for cuts in g.cuts]
    longest = max(length for _, length in spans)
    context = max(map(sum, spans))

    def most(count: Callable[[Group], int]) -> int:
        return max(sum(map(count, lane)) for lane in lanes)

    used = most(lambda group: len(group.prompt) + sum(map(len, group.responses)))
    tokens = coarse(used, 512) if a.small else bucket(used, 4, 32)
    rows = bucket(most(lambda group: len(group.responses)), 1, 16)

    def share(count: Callable[[Group], int], steps: int) -> int:
        return tokens * bucket(math.ceil(32 * most(count) / used), steps) // 32

    read = share(lambda g: sum(map(len, g.read)), 1)
    contexts = share(lambda g: sum(len(x) - 1 for x in g.cuts), 2)
    if attention.has_kernel(model.dtype, a.head_dim, a.sinks):
        length = bucket(context, 2, attention.TILE)
        return Sizes(tokens, read, rows, bucket(most(lambda g: sum(len(x) - 1 for x in g.cuts)), 2), length, length)
    if context <= 16:  # each context is then a block, prompt and all
        return Sizes(tokens, read, rows, contexts, bucket(context, 1, 8), bucket(context, 1, 8))
    length = min(bucket(longest, 1, 8), blocked.BLOCK)
    context = bucket(context, 1, 128)
    return Sizes(tokens, read, rows, math.ceil(tokens / length) + contexts + rows, length, context)


def pack(lanes: Sequence[Sequence[Group]], sizes: Sizes, width: int) -> Packed:
    """Lays groups out on the host. Outputs come back as rows of `width` tokens, in the order given."""
    choices = max((x.shape[-1] for lane in lanes for group in lane for x in group.allowed), default=0)
    return jax.tree.map(lambda *arrays: np.stack(arrays), *(_pack_lane(lane, sizes, width, choices) for lane in lanes))


def _pack_lane(groups: Sequence[Group], sizes: Sizes, width: int, choices: int) -> Packed:
    total = sizes.tokens
    full = functools.partial(np.full, dtype=np.int32)
    lane = Packed(
        tokens=full(total, 0),
        positions=full(total, 0),
        queries=full((sizes.blocks, sizes.block_length), total),
        contexts=full((sizes.blocks, sizes.context), total),
        outputs=full(total, sizes.blocks * sizes.block_length),
        targets=full(sizes.response_tokens, 0),
        previous=full(sizes.response_tokens, total),
        places=full(sizes.response_tokens, total),
        rows=full((sizes.rows, width), sizes.response_tokens),
        allowed=full((sizes.response_tokens, choices), 0) if choices else None,
    )
    blocks: list[tuple[np.ndarray, np.ndarray, int]] = []
    spans: list[tuple[np.ndarray, np.ndarray | None]] = []  # a prompt, or a context with its prompt
    rows = iter(lane.rows)
    end = 0
    response_end = 0

    def write(tokens: np.ndarray, position: int) -> np.ndarray:
        nonlocal end
        places = np.arange(end, end + len(tokens))
        end = end + len(tokens)
        lane.tokens[places] = tokens
        lane.positions[places] = position + np.arange(len(tokens))
        return places

    def attend(queries: np.ndarray, context: np.ndarray, first: int = 0) -> None:
        blocks.extend(
            (queries[i : i + sizes.block_length], context, first) for i in range(0, len(queries), sizes.block_length)
        )

    for group in groups:
        prompt = write(group.prompt, 0)
        spans.append((prompt, None))
        if not _whole_rows(lane):
            attend(prompt, prompt)
        for i, tokens in enumerate(group.responses):
            response = write(tokens, len(prompt))
            previous = response - 1
            for start, stop in itertools.pairwise(group.cuts[i] if group.cuts else (0, len(tokens))):
                own = response[start:stop]
                context = np.concatenate([prompt, own])
                spans.append((own, prompt))
                lane.positions[own] -= start
                previous[start : start + 1] = prompt[-1] if len(prompt) else total  # a scorer needs no prompt
                if not _whole_rows(lane):
                    attend(own, context)
                elif i == start == 0:  # the prompt's own queries ride with the first context
                    attend(context, context)
                else:
                    attend(own, context, first=len(prompt))
            read = group.read[i] if group.read else np.arange(len(tokens))
            places = np.arange(response_end, response_end + len(read))
            response_end = response_end + len(read)
            lane.targets[places] = tokens[read]
            lane.places[places] = response[read]
            lane.previous[places] = previous[read]
            next(rows)[read] = places
            if group.allowed:
                lane.allowed[places] = group.allowed[i][read]
    # Blocks that run together read as far as the furthest of them sees, so like goes with like.
    for block, (part, context, first) in enumerate(sorted(blocks, key=lambda b: -lane.positions[b[0][-1]])):
        lane.queries[block, first : first + len(part)] = part
        lane.contexts[block, : len(context)] = context
        lane.outputs[part] = block * sizes.block_length + first + np.arange(len(part))
    length = min(sizes.block_length, delta.CHUNK)
    return (
        dataclasses.replace(lane, chunks=delta.in_chunks(spans, total, sizes.chunks, length)) if sizes.chunks else lane
    )


def _whole_rows(packed: Packed) -> bool:
    """Whether a block is a whole row, prompt and response, as the fused causal kernels need."""
    return packed.queries.shape[-1] == packed.contexts.shape[-1]


@jax.custom_vjp
def _move(x: jax.Array, index: jax.Array, inverse: jax.Array) -> jax.Array:
    """`take` where no place is read twice, so that the gradient is a gather too, which is faster than a scatter."""
    return take(x, index)


_move.defvjp(lambda x, index, inverse: (take(x, index), inverse), lambda inverse, g: (take(g, inverse), None, None))


def _gather(x: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.collapse(take(x, index), 0, 2)


def stream(model: Decoder, packed: Packed, keep: str | None = None) -> jax.Array:
    """The last hidden state [D, N, W] of every token."""

    def attend(
        q: jax.Array, k: jax.Array, v: jax.Array, window: int | None, sinks: Any, _: None
    ) -> tuple[jax.Array, None]:
        if not _whole_rows(packed):
            blocks = blocked.Blocks(packed.queries, take(packed.positions, packed.queries), packed.contexts)
            return blocked.attend(q, k, v, blocks, window, sinks), None
        queries = jax.lax.collapse(packed.queries, 1)
        q = _move(q, queries, packed.outputs).reshape(-1, packed.queries.shape[-1], *q.shape[2:])
        lengths = (packed.contexts < packed.tokens.shape[1]).sum(-1).reshape(-1)
        out = attention.causal(q, _gather(k, packed.contexts), _gather(v, packed.contexts), window, sinks, lengths)
        return _move(out.reshape(*queries.shape, *out.shape[2:]), packed.outputs, queries), None

    def recur(inputs: delta.Inputs, _: None) -> tuple[jax.Array, None]:
        return delta.over_stream(inputs, packed.chunks), None

    return model.hidden(packed.tokens, packed.positions, attend, keep=keep, recur=recur)[0]


def restricted(logits: jax.Array, allowed: jax.Array | None) -> jax.Array:
    """Leaves the tokens in `allowed` [..., C], which holds ids plus one, and zeros. All zeros leave every token."""
    if allowed is None:
        return logits
    kept = (allowed[..., None] == jnp.arange(1, logits.shape[-1] + 1)).any(-2) | ~allowed.any(-1, keepdims=True)
    return jnp.where(kept, logits, RULED_OUT)
