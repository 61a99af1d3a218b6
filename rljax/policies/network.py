"""The policy with any critic: which weights a run holds, and the outputs for each token that stages can ask for."""

import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from ml_collections import ConfigDict

from rljax import mesh as meshes
from rljax.config import Stage
from rljax.models import Decoder
from rljax.models import packed as packed_lib
from rljax.models import weights as weights_lib
from rljax.models.blocked import take
from rljax.models.product import project
from rljax.models.weights import Weights
from rljax.policies import packing
from rljax.policies.decoder import Policy
from rljax.sampling import Sampler
from rljax.types import Rollouts

CRITIC = "critic/"
DELAYED = "delayed"
_OWN = {"logprobs", "tokens", "stop_ids", "hidden", "head"}
_HEAD, _BIAS, _OWN_HEAD = (CRITIC + name for name in ("value_head", "value_bias", "own/"))


class Network:
    def __init__(self, config: ConfigDict, policy: Policy, mesh: Mesh):
        self.policy = policy
        self.mesh = mesh
        self.critic = config.recipe.critic
        self.temperature = config.rollout.temperature
        self.scorer = policy.model.architecture.labels > 0
        a = policy.model.architecture
        inputs = {"width": a.width, "vocabulary": a.vocab_size, "rng": np.random.default_rng(config.seed)}
        own = Stage.of(config.recipe.head)(inputs) if config.recipe.head else {}
        self.first_head = {_OWN_HEAD + name: np.asarray(x, np.float32) for name, x in own.items()}
        self.readouts = {
            name: Stage.of(fn) for name, fn in {"entropy": packed_lib.entropy, **config.recipe.readouts}.items()
        }
        for stage in self.readouts.values():
            stage.check({*_OWN, *config.recipe.models, *config.needs, *[DELAYED] * bool(config.recipe.delay)})
        self.others = {name for stage in self.readouts.values() for name in stage.needs} - _OWN
        self.stop_ids = Sampler(1, stop_ids=config.rollout.stop_ids).choice(policy.model).stop_ids
        self.heads = len(config.rewards) + 1 if self.critic and self.critic.per_reward else 1

    def layout(self) -> tuple[Weights, Weights]:
        """The shapes of the weights that are trained, the critic's among them, and of those that are not."""
        trained, frozen = self.policy.split(weights_lib.layout(self.policy.model, self.mesh))
        like = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.float32, sharding=NamedSharding(self.mesh, jax.P()))
        if self.critic:
            trained |= self._copied(trained)
            trained |= {_HEAD: like((self.heads, self.policy.model.architecture.width)), _BIAS: like((self.heads,))}
        return trained | {name: like(x.shape) for name, x in self.first_head.items()}, frozen

    def first_params(self, params: Weights) -> Weights:
        """The policy's trained weights, the recipe's own, and a critic that starts from the first and gives 0."""
        own = meshes.put(self.first_head, self.mesh)
        if not self.critic:
            return params | own
        layout = self.layout()[0]
        head = meshes.zeros({name: layout[name] for name in (_HEAD, _BIAS)})
        return params | jax.tree.map(jnp.copy, self._copied(params)) | head | own

    def _copied(self, params: Weights) -> Weights:
        return {CRITIC + name: x for name, x in params.items() if self.critic.separate and name != "head"}

    def __call__(
        self,
        params: Weights,
        frozen: Weights,
        packed: packed_lib.Packed,
        names: Collection[str],
        keep: str | None = None,
    ) -> dict[str, jax.Array]:
        """`logprobs` or `scores`, and the outputs among `names`, each [rows, T]. `frozen` also holds the `others`."""
        model = self.policy.holding(params, frozen)
        stream = packed_lib.stream(model, packed, keep)
        if self.scorer:
            places = packed.places
            outputs = {"scores": model.scores(take(stream, packed.places))}
        else:
            places = packed.previous
            outputs = self._read_logits(model, take(stream, places), params | frozen, packed, names)
        if "hidden" in names:
            outputs["hidden"] = take(stream, packed.places).astype(jnp.float32)
        if "values" in names:
            if self.critic.separate:
                own = {n.removeprefix(CRITIC): x for n, x in params.items() if n.startswith(CRITIC)}
                stream = packed_lib.stream(self.policy.holding(params, frozen, own), packed, keep)
            values = project(take(stream, places).astype(jnp.float32), params[_HEAD]) + params[_BIAS]
            outputs["values"] = values if self.critic.per_reward else values[..., 0]
        return packed_lib.by_row(outputs, packed)

    def _read_logits(
        self, model: Decoder, hidden: jax.Array, weights: Weights, packed: packed_lib.Packed, names: Collection[str]
    ) -> dict[str, jax.Array]:
        def run(stage: Stage, inputs: dict[str, Any]) -> jax.Array:
            return stage(inputs | {"stop_ids": self.stop_ids, "head": self.head(weights)})

        stages = {name: stage for name, stage in self.readouts.items() if name in names}
        others = {name: weights[f"other/{name}"] for stage in stages.values() for name in sorted(stage.needs - _OWN)}
        return packed_lib.read_logits(
            model,
            hidden,
            packed,
            self.temperature,
            {name: functools.partial(run, stage) for name, stage in stages.items()},
            {name: (other, packed_lib.hidden_before(other, packed)) for name, other in others.items()},
        )

    @staticmethod
    def head(params: Weights) -> Weights:
        """The weights that `recipe.head` made."""
        return {name.removeprefix(_OWN_HEAD): x for name, x in params.items() if name.startswith(_OWN_HEAD)}

    @functools.cached_property
    def _compiled(self) -> Any:
        options = packing.compiler_options(self.policy.model, self.mesh)
        return jax.jit(self.__call__, static_argnames="names", compiler_options=options)

    def read(
        self,
        params: Weights,
        frozen: Weights,
        rollouts: Rollouts,
        rows: np.ndarray,
        names: Collection[str],
        budget: int,
    ) -> dict[str, np.ndarray]:
        """The outputs [P, G, T] on the chosen `rows` [P, G] of a batch, without a gradient; zero elsewhere."""

        def run(packed: packed_lib.Packed) -> Any:
            return self._compiled(params, frozen, packed, names=frozenset(names))

        return packing.read(run, self.policy.model, rollouts, rows, self.mesh, budget)
