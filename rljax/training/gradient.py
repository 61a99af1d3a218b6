"""The gradient of one update, added up over micro-batches, and what can be measured on the way at no cost."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rljax import losses
from rljax import mesh as meshes
from rljax.errors import require
from rljax.models.packed import Packed
from rljax.models.weights import Weights
from rljax.policies import packing
from rljax.policies.network import Network
from rljax.training.objective import Arrays, Objective
from rljax.types import Rollouts

_MEASURED = {"mask", "given", "unfiltered_logprobs", "advantages"}


class Gradient:
    def __init__(self, network: Network, objective: Objective, budget: int, minibatches: int):
        self.network = network
        self.objective = objective
        self.budget = budget
        self.minibatches = minibatches
        self._weigh = jax.jit(objective.weigh)
        shardings = {name: like.sharding for name, like in network.layout()[0].items()}
        self.of_micro_batch = jax.jit(
            jax.grad(self._loss, has_aux=True),
            static_argnames=("keep", "group_size"),
            out_shardings=(shardings, None),
            compiler_options=packing.compiler_options(network.policy.model, network.mesh),
        )

    def __call__(
        self, params: Weights, frozen: Weights, rollouts: Rollouts, arrays: Arrays, skip_rows: bool
    ) -> tuple[Weights, dict[str, float]]:
        """The gradient over the rows that `arrays` has valid, and sums of what was measured."""
        total = None
        parts = []
        mesh = self.network.mesh
        for (*inputs, shared), options in self.micro_inputs(rollouts, arrays, skip_rows):
            with jax.set_mesh(mesh):
                inputs = meshes.put(inputs, mesh, meshes.LANES)
                gradient, sums = self.of_micro_batch(params, frozen, *inputs, shared, **options)
                total = gradient if total is None else _add(total, gradient)
            del gradient
            parts.append(sums)
        assert total is not None
        parts = meshes.fetch(parts)
        drift = np.concatenate([part.pop("drift", []) for part in parts])
        totals = {name: sum(float(part[name]) for part in parts) for name in parts[0]}
        return total, totals | {"effective_sample_size": _sample_size(drift[~np.isnan(drift)])}

    def micro_inputs(self, rollouts: Rollouts, arrays: Arrays, skip_rows: bool) -> Iterator[tuple[list[Any], Arrays]]:
        """The arguments of each call of `of_micro_batch` that follow the weights, on the host."""
        objective = self.objective
        mask = arrays["mask"]
        shape = arrays["valid"].shape
        weights, needed = jax.device_get(self._weigh(arrays))
        if not skip_rows:
            needed = mask.any(-1)
        if not needed.any():  # one row runs all the same, so that the step is like any other
            needed = (np.arange(needed.size) == mask.any(-1).argmax()).reshape(shape)
        names = (objective.loss_needs - set(objective.outputs) | _MEASURED) & set(arrays)
        shared = {name: arrays[name] for name in {"step", "key", *(name for name in names if not arrays[name].ndim)}}
        for name in names - set(shared):
            require(
                arrays[name].shape[:2] in ((), shape[:1], shape),
                f"A loss reads {name!r}, which has the shape {arrays[name].shape}. A loss gets its arrays a response "
                f"at a time, so each must be {shape[:1]}, a number for each prompt, or begin with {shape}, the prompts "
                "and their responses. Repeat a prompt's vector for each response, or reduce it in recipe.derive.",
            )
        by_row = {n: np.broadcast_to(x[:, None], shape) if (x := arrays[n]).ndim == 1 else x for n in names - {*shared}}
        model = self.network.policy.model
        mesh = self.network.mesh
        rowwise = objective.rowwise
        for micro in packing.micro_batches(model, rollouts, needed, mesh, self.budget, rowwise, self.minibatches):
            rows = jax.tree.map(micro.select, (by_row, weights))
            yield [micro.packed, *rows, shared], {"keep": micro.keep, "group_size": 1 if rowwise else shape[1]}

    def _loss(
        self,
        params: Weights,
        frozen: Weights,
        packed: Packed,
        arrays: Arrays,
        weights: Arrays,
        shared: Arrays,
        *,
        keep: str,
        group_size: int,
    ) -> tuple[jax.Array, Arrays]:
        names = {name.removeprefix("old_") for name in self.objective.loss_needs - set(arrays)}
        outputs = self.network(params, frozen, packed, names, keep)
        # Masked here, so that nothing a loss does with padding can reach the weights.
        outputs = {name: jnp.where(arrays["mask"].T, value.T, 0.0).T for name, value in outputs.items()}
        arrays = {f"old_{name}": jax.lax.stop_gradient(value) for name, value in outputs.items()} | arrays | outputs
        arrays, weights = jax.tree.map(lambda x: x.reshape(-1, group_size, *x.shape[1:]), (arrays, weights))
        arrays |= shared | {"head": self.network.head(params)}
        loss, terms = self.objective.loss(arrays, weights)
        sums = {"tokens": arrays["mask"].sum()}
        if self.objective.samples:
            sums |= self._measure(jax.lax.stop_gradient(arrays), weights)
        return loss, sums | {"loss": loss} | {f"loss/{name}": value for name, value in terms.items()}

    def _measure(self, arrays: Arrays, weights: Arrays) -> Arrays:
        logprobs = arrays["logprobs"]
        sampled = arrays["mask"] & ~arrays["given"]
        gap = jnp.where(sampled, logprobs - arrays["unfiltered_logprobs"], 0.0)
        sums = {
            "sampled": sampled.sum(),
            "gap": jnp.abs(gap).sum(),
            "kl": (jnp.expm1(jnp.minimum(gap, 20)) - gap).sum(),
            "drift": jnp.where(sampled.any(-1), gap.sum(-1), jnp.nan).reshape(-1),  # each row's log importance weight
        }
        if "ref_logprobs" in arrays:
            sums["kl_reference"] = losses.kl(logprobs, arrays["ref_logprobs"]).sum(where=sampled)
        if "advantages" in arrays:
            # Whatever the method calls it, a token is clipped if it has an advantage and yet gets no gradient.
            first, term = next(iter(self.objective.terms.items()))
            read = term.loss.inputs.get("logprobs", "logprobs")
            slopes = jax.grad(lambda x: self.objective.loss(arrays | {read: x}, weights)[1][first])(arrays[read])
            pushed = sampled & (arrays["advantages"] != 0)
            sums |= {"pushed": pushed.sum(), "clipped": (pushed & (slopes == 0)).sum()}
        return sums


def _sample_size(log_weights: np.ndarray) -> float:
    """As `losses.effective_sample_size`, on the host, where another number of rows is not another compilation."""
    weights = np.exp(log_weights - log_weights.max(initial=-np.inf), dtype=np.float64)
    return float(weights.sum() ** 2 / (len(weights) * np.square(weights).sum())) if len(weights) else 1.0


@functools.partial(jax.jit, donate_argnums=0)
def _add(total: Any, gradient: Any) -> Any:
    return jax.tree.map(jnp.add, total, gradient)
