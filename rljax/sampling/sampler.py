"""The host's side of sampling: laying prompts out over lanes and waves, narrowing the batch, and stop strings."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from rljax import mesh as meshes
from rljax.errors import require
from rljax.models import weights as weights_lib
from rljax.models.architecture import LayerKind
from rljax.models.decoder import Decoder
from rljax.models.packed import bucket
from rljax.sampling import decode
from rljax.sampling.guided import Guided
from rljax.sampling.search._solutions import Boundaries

_MOST_SLOTS = {"cpu": 128, "gpu": 512, "tpu": 256}
_FEWEST_SLOTS = {"cpu": 4, "gpu": 64, "tpu": 32}  # below this, a step only waits for the weights
_WAVE = 4  # rows for each slot whose prompts are held at once
_STOP_CHECK_STEPS = 16


@dataclasses.dataclass(frozen=True)
class Samples:
    """G responses to each of P prompts, right-padded to T tokens with zeros."""

    tokens: np.ndarray  # [P, G, T]
    lengths: np.ndarray  # [P, G] counting the stop token
    finished: np.ndarray  # [P, G] ended on a stop token or a stop string
    logprobs: np.ndarray  # [P, G, T] under the distribution that was sampled, after filters
    unfiltered_logprobs: np.ndarray  # [P, G, T] over the whole vocabulary, as the trainer scores
    entropy: np.ndarray  # [P, G, T] of that unfiltered distribution

    @property
    def mask(self) -> np.ndarray:
        return np.arange(self.tokens.shape[-1]) < self.lengths[..., None]

    def rows(self) -> list[list[int]]:
        """The P * G responses without their padding, group by group."""
        return [self.tokens[at][:length].tolist() for at, length in np.ndenumerate(self.lengths)]

    @classmethod
    def of(cls, tokens: np.ndarray, scores: np.ndarray, lengths: np.ndarray, finished: np.ndarray) -> "Samples":
        """From what decoding has written."""
        mask = np.arange(tokens.shape[-1]) < lengths[..., None]
        return cls(tokens * mask, lengths, finished, *np.where(mask, np.moveaxis(scores, -1, 0), 0))


@dataclasses.dataclass(frozen=True)
class Layout:
    """How one call's rows are spread out. A group is cut into pieces when there are fewer prompts than lanes."""

    pieces: int  # of each group
    rows: int  # in a piece
    prompts: int  # pieces in a lane at a time
    slots: int  # in a lane


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Samples groups of responses. A response depends on its prompt, the key and its own index, not on the batching.

    Attributes:
      max_new_tokens: the longest response, counting its stop token.
      temperature: 0 is greedy.
      top_k, top_p, min_p: see `filter_logits`.
      stop: strings that end a response, with the token that completes them. They need `tokenizer`.
      stop_ids: tokens that end a response; by default every stop id of the checkpoint.
      slots: rows that a lane decodes at once; 0 chooses from the device's memory.
      mesh: the model's mesh; by default the first device.
      one_step: ends a response with its first step. It needs `tokenizer`.
    """

    max_new_tokens: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    stop: tuple[str, ...] = ()
    stop_ids: tuple[int, ...] | None = None
    slots: int = 0
    tokenizer: Any = None
    mesh: Mesh | None = None
    one_step: Boundaries | None = None

    def __post_init__(self) -> None:
        require(self.max_new_tokens >= 1, f"max_new_tokens must be at least 1, not {self.max_new_tokens}.")
        require(0 <= self.temperature < math.inf, f"temperature must be 0 or more, not {self.temperature}.")
        require(self.top_k >= 0, f"top_k must be 0 or more, not {self.top_k}.")
        require(0 < self.top_p <= 1, f"top_p must be above 0 and at most 1, not {self.top_p}.")
        require(0 <= self.min_p <= 1, f"min_p must be between 0 and 1, not {self.min_p}.")
        ids = np.ravel(() if self.stop_ids is None else self.stop_ids)
        require(not ids.size or ids.dtype.kind == "i", f"stop_ids must be token ids, not {self.stop_ids!r}.")
        require(self.slots >= 0, f"slots must be 0 or more, not {self.slots}.")
        require(
            not isinstance(self.stop, str) and all(self.stop), "stop must be a tuple of strings, none of them empty."
        )
        require(not self.stop or self.tokenizer is not None, "Stop strings need a tokenizer.")

    def __call__(
        self, model: Decoder | Guided, prompts: Sequence[Sequence[int]], key: jax.Array, group_size: int = 1
    ) -> Samples:
        """`group_size` responses to each of `prompts`, which are P lists of token ids. The arrays are [P, G, T]."""
        self.check(model, prompts)
        require(group_size >= 1, f"The number of responses must be at least 1, not {group_size}.")
        mesh = self.mesh or meshes.single()
        longest = max(map(len, prompts))
        lanes = meshes.lanes(mesh)
        layout = self.layout(model, mesh, len(prompts), group_size, longest)
        keys = np.asarray(row_keys(key, len(prompts), layout.pieces * layout.rows)).reshape(-1, layout.rows, 2)
        pieces = [prompt for prompt in prompts for _ in range(layout.pieces)]
        size = lanes * layout.prompts
        with jax.set_mesh(mesh):
            unrolled = laid_out(model, mesh)
            waves = [
                self._wave(model, unrolled, pieces[i : i + size], keys[i : i + size], layout, mesh)
                for i in range(0, len(pieces), size)
            ]
        parts = (np.concatenate(x).reshape(len(prompts), -1, *x[0].shape[2:]) for x in zip(*waves, strict=True))
        return Samples.of(*(x[:, :group_size] for x in parts))

    def check(self, model: Decoder | Guided, prompts: Sequence[Sequence[int]]) -> None:
        require(len(prompts) and all(map(len, prompts)), "Sampling needs at least one prompt, and a token in each.")
        require(
            not parts_of(model)[0].architecture.labels, "This is a reward model. It scores text, and cannot write any."
        )
        longest = max(map(len, prompts))
        limit = min(x.architecture.max_positions for x in parts_of(model))
        require(
            longest + self.max_new_tokens <= limit,
            f"{longest} prompt tokens and {self.max_new_tokens} new ones exceed the model's {limit} positions.",
        )

    def has_stop_string(self, ids: Sequence[int]) -> bool:
        text = self.tokenizer.decode(list(ids)) if self.stop else ""
        return any(stop in text for stop in self.stop)

    def choice(self, model: Decoder | Guided) -> decode.Choice:
        own = parts_of(model)[0].architecture.stop_ids
        stop_ids = own if self.stop_ids is None else tuple(np.ravel(self.stop_ids).tolist())
        return decode.Choice(self.temperature, self.top_k, self.top_p, self.min_p, stop_ids)

    def layout(self, model: Decoder | Guided, mesh: Mesh, prompts: int, group_size: int, longest: int) -> Layout:
        lanes = meshes.lanes(mesh)
        device = mesh.devices.flat[0]
        fitting = 2 ** int(math.log2(max(0.4 * rows_fitting(model, mesh, self.max_new_tokens), 1)))
        slots = self.slots or min(fitting, _MOST_SLOTS[device.platform])
        pieces = min(max(lanes // prompts, math.ceil(group_size / (_WAVE * slots))), group_size)
        rows = math.ceil(group_size / pieces)
        each = math.ceil(prompts * pieces / lanes)
        held = min(_WAVE * slots // rows, int(0.1 * rows_fitting(model, mesh, self.prompt_sizes(longest - 1)[1])))
        each = min(bucket(math.ceil(each / math.ceil(each / max(held, 1))), 2), max(held, 1))  # in waves of like size
        return Layout(pieces, rows, each, min(slots, each * rows))

    def prompt_sizes(self, longest: int) -> tuple[int, int]:
        """The length that prompts are read at, and that of their cache.

        The second is coarser: decoding is slow to compile, and beside long responses a shared prompt costs little.
        """
        length = bucket(longest, 4, 16)
        return length, bucket(length, 4, max(min(bucket(self.max_new_tokens), 256), 64 if length <= 64 else 128))

    def _wave(
        self, model: Any, unrolled: Any, prompts: Sequence[Any], keys: np.ndarray, layout: Layout, mesh: Mesh
    ) -> list[np.ndarray]:
        """Tokens, scores, lengths and finished, each [prompts, rows, ...]."""
        lanes = meshes.lanes(mesh)
        count = len(prompts)

        def on_lanes(x: np.ndarray) -> np.ndarray:
            x = np.pad(x, [(0, lanes * layout.prompts - count)] + [(0, 0)] * (x.ndim - 1))
            return x.reshape(lanes, layout.prompts, *x.shape[1:])

        cached = np.array([len(prompt) - 1 for prompt in prompts], np.int32)
        length, capacity = self.prompt_sizes(int(cached.max()))
        tokens = np.array([[*prompt[:-1], *[0] * (length + 1 - len(prompt))] for prompt in prompts], np.int32)
        rows = on_lanes(np.full(count, layout.rows)).sum(1, dtype=np.int32)
        last = np.array([prompt[-1] for prompt in prompts], np.int32)
        tokens, *rest = meshes.put(
            (on_lanes(tokens), on_lanes(cached), on_lanes(last), on_lanes(keys).reshape(lanes, -1, 2), rows),
            mesh,
            meshes.LANES,
        )
        held = decode.Prompts(decode.prefill(model, tokens, rest[0], capacity), *rest)
        written = self.decoded(unrolled, held, rows, layout.slots, mesh)
        return [x.reshape(-1, layout.rows, *x.shape[2:])[:count] for x in written]

    def decoded(self, model: Any, held: decode.Prompts, rows: np.ndarray, count: int, mesh: Mesh) -> list[np.ndarray]:
        """Tokens, scores, lengths and finished, each [lanes, rows, ...], from an unrolled model in `count` slots."""
        slots, written = decode.start(held, count, self.max_new_tokens)
        # Another size is another compilation, which a small model or a short response does not repay.
        narrows = not parts_of(model)[0].architecture.small and self.max_new_tokens > 32
        fewest = _FEWEST_SLOTS[mesh.devices.flat[0].platform] if narrows else count
        steps = _STOP_CHECK_STEPS if self.stop or self.one_step else np.iinfo(np.int32).max
        while True:
            size = slots.live.shape[1]
            floor = size // 2 if size // 2 >= fewest else 0
            slots, written = decode.decode(model, held, slots, written, floor, steps, self.choice(model))
            if self.stop:
                written = self._cut_at_stop_strings(written, mesh)
            if self.one_step:
                written = self._cut_after_a_step(self.one_step, written, mesh)
            live, started = meshes.fetch((slots.live, written.started))
            if (started == rows).all() and not live.any():
                return list(meshes.fetch(written[:4]))
            if (started == rows).all() and live.sum(1).max() <= floor:
                slots = decode.shrink(slots, floor)

    def _cut_at_stop_strings(self, written: decode.Written, mesh: Mesh) -> decode.Written:
        tokens, lengths, finished = map(np.array, meshes.fetch((written.tokens, written.lengths, written.finished)))
        for row in zip(*np.nonzero(lengths), strict=True):

            def stops(n: int, ids: np.ndarray = tokens[row]) -> bool:
                return self.has_stop_string(ids[:n].tolist())

            if stops(lengths[row]):
                lengths[row] = bisect.bisect_left(range(lengths[row]), True, key=stops)
                finished[row] = True
        lengths, finished = meshes.put((lengths, finished), mesh, meshes.LANES)
        return written._replace(lengths=lengths, finished=finished)

    def _cut_after_a_step(self, rule: Boundaries, written: decode.Written, mesh: Mesh) -> decode.Written:
        tokens, scores, lengths, finished = map(np.array, meshes.fetch(written[:4]))
        for row in zip(*np.nonzero(lengths), strict=True):
            if ends := rule(self.tokenizer, tokens[row][: lengths[row]].tolist(), scores[row][: lengths[row], 1]):
                lengths[row] = ends[0]
                finished[row] = True
        lengths, finished = meshes.put((lengths, finished), mesh, meshes.LANES)
        return written._replace(lengths=lengths, finished=finished)


def _is_decoder(x: Any) -> bool:
    return isinstance(x, Decoder)


def parts_of(model: Decoder | Guided) -> list[Decoder]:
    return list(filter(_is_decoder, jax.tree.leaves(model, _is_decoder)))


def rows_fitting(model: Decoder | Guided, mesh: Mesh, tokens: int) -> float:
    """How many caches of so many tokens would fill a device."""
    layers = [(part, kind) for part in parts_of(model) for kind in part.architecture.layers]
    return meshes.memory(mesh.devices.flat[0]) / sum(_cache_bytes(*layer, mesh, tokens) for layer in layers)


def laid_out(model: Decoder | Guided, mesh: Mesh) -> Any:
    """The copy of the weights that decoding reads."""
    return jax.tree.map(lambda x: _laid_out(mesh, x) if _is_decoder(x) else x, model, is_leaf=_is_decoder)


def _cache_bytes(model: Decoder, kind: LayerKind, mesh: Mesh, tokens: int) -> int:
    if state := kind.recurrence:
        heads = state.value_heads
        each = 4 * state.key_dim * state.value_dim
    else:
        heads = kind.kv_heads * meshes.kv_copies(model.architecture.heads, kind.kv_heads, mesh)
        each = 2 * tokens * kind.head_dim * model.dtype.itemsize
    return each * (heads if heads % mesh.shape["tp"] else heads // mesh.shape["tp"])


def in_place(model: Decoder, mesh: Mesh) -> bool:
    """Whether decoding reads frozen weights where they lie. A copy is faster, but one card may have no room for it."""
    size = sum(x.size * x.dtype.itemsize for x in weights_lib.layout(model, None, frozen=True).values())
    return mesh.size == 1 and model.lora_rank > 0 and size > meshes.memory(mesh.devices.flat[0]) / 6


def _laid_out(mesh: Mesh, model: Decoder) -> Decoder:
    if in_place(model, mesh):
        return model
    unrolled = unroll(model)
    if mesh.size == 1:
        return unrolled
    # A weight at a time, since one program would hold them all twice.
    return jax.device_put(unrolled, jax.tree.map(lambda x: x.sharding, for_decoding(unrolled, mesh)))


@jax.jit
def unroll(model: Decoder) -> Decoder:
    # Joining saves an accelerator three launches a layer. A CPU runs the separate products side by side, and faster.
    return model.unrolled(join=jax.sharding.get_abstract_mesh().shape["tp"] == 1 and meshes.platform() != "cpu")


def for_decoding(unrolled: Decoder, mesh: Mesh) -> Decoder:
    """The shapes of an unrolled model, each with the sharding that decoding wants."""
    layout = weights_lib.layout(unrolled, mesh)
    weights = weights_lib.weights_of(unrolled)
    return weights_lib.filled(unrolled, {name: like.update(dtype=weights[name].dtype) for name, like in layout.items()})


@functools.partial(jax.jit, static_argnums=(1, 2))
def row_keys(key: jax.Array, prompts: int, rows: int) -> jax.Array:
    def fold(key: jax.Array, count: int) -> jax.Array:
        return jax.vmap(jax.random.fold_in, (None, 0))(key, np.arange(count))

    return jax.random.key_data(jax.vmap(lambda key: fold(key, rows))(fold(key, prompts)))
