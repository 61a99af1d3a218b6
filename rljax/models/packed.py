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

    @property
    def response_tokens(self) -> int:
        return sum(len(response) for response in self.responses)

    @property
    def tokens(self) -> int:
        return len(self.prompt) + self.response_tokens

    @property
    def contexts(self) -> int:
        """How many contexts its responses hold. A single reply is one."""
        return sum(len(cuts) - 1 for cuts in self.cuts) or len(self.responses)


Lanes = Sequence[Sequence[Group]]  # the groups of a micro-batch, by the lane that computes them


class Sizes(NamedTuple):
    """The static shape of a packed lane. One program is compiled for each."""

    tokens: int  # in the stream
    response_tokens: int  # that get outputs
    rows: int  # responses
    blocks: int  # of queries
    block_length: int  # the queries in a block
    context: int  # the keys that a block attends to
    chunks: int = 0  # for recurrent layers


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """D lanes of N tokens, of which up to M get outputs. The arrays are NumPy's on the host, and JAX's on devices.

    Most are indices into another array. An index beyond that array's end is padding.
    """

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
    size = least
    while size < n:
        size *= 4
    return size


def sizes_for(model: Decoder, lanes: Lanes) -> Sizes:
    """Returns bucketed sizes that hold each of `lanes`."""
    lanes = [lane for lane in lanes if lane]
    are_episodes = bool(lanes[0][0].cuts)
    sizes = _sizes_for_episodes(model, lanes) if are_episodes else _sizes_for_responses(model, lanes)
    return with_chunks(sizes, model, lanes)


def with_chunks(sizes: Sizes, model: Decoder, lanes: Lanes) -> Sizes:
    """Adds room for the chunks that recurrent layers read. Each prompt and context may end in a part-empty one."""
    if not model.architecture.recurrent:
        return sizes
    spans = _most(lanes, lambda group: 1 + group.contexts)
    return sizes._replace(chunks=sizes.tokens // min(sizes.block_length, delta.CHUNK) + bucket(spans, 2))


def _most(lanes: Lanes, count: Callable[[Group], int]) -> int:
    """Returns the largest total of `count` over the groups of one lane."""
    return max(sum(count(group) for group in lane) for lane in lanes)


def _has_kernel(model: Decoder) -> bool:
    return attention.has_kernel(model.dtype, model.architecture.head_dim, model.architecture.sinks)


def _sizes_for_responses(model: Decoder, lanes: Lanes) -> Sizes:
    small = model.architecture.small
    groups = [group for lane in lanes for group in lane]
    longest_response = max(len(response) for group in groups for response in group.responses)
    longest_row = max(len(group.prompt) + len(response) for group in groups for response in group.responses)
    most_rows = _most(lanes, lambda group: len(group.responses))
    most_prompts = max(len(lane) for lane in lanes)
    steps = 2 if small else 8
    least = 64 if small else 32
    tokens = bucket(_most(lanes, lambda group: group.tokens), steps, least)
    response_tokens = min(bucket(_most(lanes, lambda group: group.response_tokens), 2, least), tokens)

    if _has_kernel(model):  # each row is one block
        rows = bucket(most_rows, 2)
        length = bucket(longest_row, 2, attention.TILE)
        return Sizes(tokens, response_tokens, rows, blocks=rows, block_length=length, context=length)
    if small and longest_row <= 32 and most_rows == most_prompts:  # no prompt is shared, so here too
        rows = bucket(most_rows, 2, 16)
        length = bucket(longest_row, 1, 8)
        return Sizes(tokens, response_tokens, rows, blocks=rows, block_length=length, context=length)
    # Unused blocks and context cost next to nothing, so these sizes are generous.
    rows = bucket(most_rows, 1, 16)
    length = min(bucket(longest_response, 1, 8), blocked.BLOCK)
    context = bucket(longest_row, 1, 16) if longest_row <= 128 else bucket(tokens)
    blocks = math.ceil(tokens / length) + rows + bucket(most_prompts, 1, rows // 2)
    return Sizes(tokens, response_tokens, rows, blocks, length, context)


def _sizes_for_episodes(model: Decoder, lanes: Lanes) -> Sizes:
    episodes = [(group.prompt, int(np.diff(cuts).max())) for lane in lanes for group in lane for cuts in group.cuts]
    longest_context = max(length for _, length in episodes)
    longest_with_prompt = max(len(prompt) + length for prompt, length in episodes)
    most_contexts = _most(lanes, lambda group: group.contexts)
    used = _most(lanes, lambda group: group.tokens)
    tokens = coarse(used, 512) if model.architecture.small else bucket(used, 4, 32)
    rows = bucket(_most(lanes, lambda group: len(group.responses)), 1, 16)

    def as_share(count: int, steps: int) -> int:
        """Buckets a count in 32nds of the tokens. That share changes far less in a run than the count does."""
        return tokens * bucket(math.ceil(32 * count / used), steps) // 32

    response_tokens = as_share(_most(lanes, lambda group: sum(len(places) for places in group.read)), 1)
    contexts = as_share(most_contexts, 2)
    if _has_kernel(model):  # each context is one block, prompt and all
        length = bucket(longest_with_prompt, 2, attention.TILE)
        blocks = bucket(most_contexts, 2)
        return Sizes(tokens, response_tokens, rows, blocks, block_length=length, context=length)
    if longest_with_prompt <= 16:  # and so is a very short one
        length = bucket(longest_with_prompt, 1, 8)
        return Sizes(tokens, response_tokens, rows, blocks=contexts, block_length=length, context=length)
    length = min(bucket(longest_context, 1, 8), blocked.BLOCK)
    blocks = math.ceil(tokens / length) + contexts + rows
    return Sizes(tokens, response_tokens, rows, blocks, length, context=bucket(longest_with_prompt, 1, 128))


def pack(lanes: Lanes, sizes: Sizes, width: int) -> Packed:
    """Lays groups out on the host. Outputs come back as rows of `width` tokens, in the order given."""
    choices = max((allowed.shape[-1] for lane in lanes for group in lane for allowed in group.allowed), default=0)
    packed = []
    for groups in lanes:
        packer = _LanePacker(sizes, width, choices)
        for group in groups:
            packer.add(group)
        packed.append(packer.finish())
    return jax.tree.map(lambda *arrays: np.stack(arrays), *packed)


class _Block(NamedTuple):
    """Queries that attend together. Both arrays are places in the stream."""

    queries: np.ndarray
    context: np.ndarray
    offset: int  # of the first query within the block


class _LanePacker:
    """Fills the arrays of one lane, a group at a time."""

    def __init__(self, sizes: Sizes, width: int, choices: int):
        full = functools.partial(np.full, dtype=np.int32)
        self.sizes = sizes
        self.lane = Packed(
            tokens=full(sizes.tokens, 0),
            positions=full(sizes.tokens, 0),
            queries=full((sizes.blocks, sizes.block_length), sizes.tokens),
            contexts=full((sizes.blocks, sizes.context), sizes.tokens),
            outputs=full(sizes.tokens, sizes.blocks * sizes.block_length),
            targets=full(sizes.response_tokens, 0),
            previous=full(sizes.response_tokens, sizes.tokens),
            places=full(sizes.response_tokens, sizes.tokens),
            rows=full((sizes.rows, width), sizes.response_tokens),
            allowed=full((sizes.response_tokens, choices), 0) if choices else None,
        )
        self.whole_rows = _whole_rows(self.lane)
        self.blocks: list[_Block] = []
        self.spans: list[tuple[np.ndarray, np.ndarray | None]] = []  # a prompt, or a context with its prompt
        self.tokens_used = 0
        self.outputs_used = 0
        self.rows_used = 0

    def add(self, group: Group) -> None:
        prompt = self._write(group.prompt, position=0)
        self.spans.append((prompt, None))
        if not self.whole_rows:
            self._attend(prompt, prompt)
        for i in range(len(group.responses)):
            self._add_response(group, i, prompt)

    def _add_response(self, group: Group, i: int, prompt: np.ndarray) -> None:
        """Adds response `i` of a group whose prompt is at these places in the stream."""
        lane = self.lane
        tokens = group.responses[i]
        places = self._write(tokens, position=len(prompt))
        previous = places - 1
        cuts = group.cuts[i] if group.cuts else (0, len(tokens))
        for start, stop in itertools.pairwise(cuts):
            # Each context follows straight on from the prompt.
            span = places[start:stop]
            with_prompt = np.concatenate([prompt, span])
            self.spans.append((span, prompt))
            lane.positions[span] -= start
            previous[start : start + 1] = prompt[-1] if len(prompt) else self.sizes.tokens  # a scorer needs no prompt
            if not self.whole_rows:
                self._attend(span, with_prompt)
            elif i == 0 and start == 0:  # the prompt's own queries ride with the first context
                self._attend(with_prompt, with_prompt)
            else:
                self._attend(span, with_prompt, offset=len(prompt))

        read = group.read[i] if group.read else np.arange(len(tokens))
        outputs = np.arange(self.outputs_used, self.outputs_used + len(read))
        lane.targets[outputs] = tokens[read]
        lane.places[outputs] = places[read]
        lane.previous[outputs] = previous[read]
        lane.rows[self.rows_used, read] = outputs
        if group.allowed:
            lane.allowed[outputs] = group.allowed[i][read]
        self.outputs_used += len(read)
        self.rows_used += 1

    def _write(self, tokens: np.ndarray, position: int) -> np.ndarray:
        """Appends tokens to the stream, the first at that position in its text. Returns their places."""
        places = np.arange(self.tokens_used, self.tokens_used + len(tokens))
        self.tokens_used += len(tokens)
        self.lane.tokens[places] = tokens
        self.lane.positions[places] = position + np.arange(len(tokens))
        return places

    def _attend(self, queries: np.ndarray, context: np.ndarray, offset: int = 0) -> None:
        length = self.sizes.block_length
        for first in range(0, len(queries), length):
            self.blocks.append(_Block(queries[first : first + length], context, offset))

    def finish(self) -> Packed:
        lane = self.lane
        sizes = self.sizes
        # Blocks that run together read as far as the furthest of them sees, so they are sorted by how far that is.
        blocks = sorted(self.blocks, key=lambda block: -lane.positions[block.queries[-1]])
        for i, (queries, context, offset) in enumerate(blocks):
            lane.queries[i, offset : offset + len(queries)] = queries
            lane.contexts[i, : len(context)] = context
            lane.outputs[queries] = i * sizes.block_length + offset + np.arange(len(queries))
        if not sizes.chunks:
            return lane
        chunks = delta.in_chunks(self.spans, sizes.tokens, sizes.chunks, min(sizes.block_length, delta.CHUNK))
        return dataclasses.replace(lane, chunks=chunks)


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
    """Returns the model's last hidden state at every token, [D, N, W]. `keep` is as for `Decoder.hidden`."""

    def attend(
        q: jax.Array, k: jax.Array, v: jax.Array, window: int | None, sinks: jax.Array | None, _: None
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
    """Rules out every token of `logits` [..., V] that is not `allowed`.

    `allowed` [..., C] holds token ids plus one, padded with zeros. Where it is all zeros, every token is allowed.
    """
    if allowed is None:
        return logits
    listed = (allowed[..., None] == jnp.arange(1, logits.shape[-1] + 1)).any(-2)
    unrestricted = ~allowed.any(-1, keepdims=True)
    return jnp.where(listed | unrestricted, logits, RULED_OUT)
