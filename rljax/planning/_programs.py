"""The programs of a step, at their largest, called with shapes in place of arrays."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from ml_collections import ConfigDict

from rljax import mesh as meshes
from rljax import optimizers
from rljax.collection import assembly
from rljax.config import Stage
from rljax.data.tasks import Task
from rljax.learners import text
from rljax.models import weights as weights_lib
from rljax.planning._compiler import Phase, bytes_per_device
from rljax.policies.network import DELAYED
from rljax.policies.placement import Placement
from rljax.sampling import Samples, decode
from rljax.sampling.sampler import for_decoding, in_place, unroll
from rljax.training.objective import GRAD_NORMS
from rljax.training.trainer import Updater
from rljax.types import State


def held(state: State) -> dict[str, int]:
    """What a run keeps on its training devices all the time."""
    parts = {
        "weights": (state["params"], state["frozen"]["weights"]),
        "optimiser state": state["optimizer"],
        "reference weights": Updater.reference(state),
        "delayed weights": state.get(DELAYED, {}),
    }
    return {name: size for name, part in parts.items() if (size := bytes_per_device(part))}


def sample(phase: Phase, config: ConfigDict, updater: Updater, placement: Placement, prompt_tokens: int) -> None:
    mesh = placement.sampling
    hollow = updater.policy.model
    sampler = text.sampler_of(config)
    weights = weights_lib.layout(hollow, mesh)
    if mesh != placement.training or config.staleness:
        weights = placement.sampling_layout(hollow)
        phase.held["weights for reading prompts"] = bytes_per_device(weights)
    model = weights_lib.filled(hollow, weights)
    lanes = meshes.lanes(mesh)
    # An evaluation is usually the larger batch.
    sizes = [(config.rollout.prompts, config.rollout.group_size), (config.eval.tasks or 1 << 20, config.eval.samples)]
    layout = max(
        (sampler.layout(hollow, mesh, *size, prompt_tokens) for size in sizes),
        key=lambda x: x.prompts * prompt_tokens + x.slots * sampler.max_new_tokens,
    )
    length, capacity = sampler.prompt_sizes(prompt_tokens - 1)
    each = np.zeros((lanes, layout.prompts), np.int32)
    keys = np.zeros((lanes, layout.prompts * layout.rows, 2), np.uint32)
    tokens, *rest = _on_lanes((each[..., None].repeat(length, -1), each, each, keys, each[:, 0]), mesh)
    with jax.set_mesh(mesh):
        unrolled = model
        if not in_place(hollow, mesh):
            unrolled = for_decoding(phase.run("unroll", None, unroll, model), mesh)
            phase.held["weights for decoding"] = bytes_per_device(unrolled)
        prompts = decode.Prompts(phase.run("prefill", "cache", decode.prefill, model, tokens, rest[0], capacity), *rest)
        slots, written = phase.run("start", "cache", decode.start, prompts, layout.slots, sampler.max_new_tokens)
        phase.run("decode", None, decode.decode, unrolled, prompts, slots, written, 0, 1, sampler.choice(hollow))
    phase.programs["decode"]["slots"] = layout.slots


def update(phase: Phase, config: ConfigDict, updater: Updater, prompt_tokens: int) -> None:
    state = updater.abstract_state()
    mesh = updater.mesh
    shape = (config.rollout.prompts, config.rollout.group_size, config.rollout.max_new_tokens)
    zeros = np.zeros(shape, np.float32)
    ones = np.ones(shape[:2], np.float32)
    samples = Samples(zeros.astype(np.int32), np.full(shape[:2], shape[2]), ones > 0, zeros, zeros, zeros)
    tasks = [Task(0, {}, [0] * prompt_tokens)] * shape[0]
    scores = dict.fromkeys(config.rewards, ones)
    rollouts = assembly.assemble(tasks, samples, scores, ones, ones > 0, ones > 0, [0] * shape[0])
    added = getattr(Stage.of(config.recipe.collect).fn, "adds", {})
    rollouts = rollouts.adding(
        **{
            name: np.ones((*shape[:2], shape[1]) if name == "beats" else shape[:rank], np.float32)
            for name, rank in added.items()
        }
    )
    objective = updater.objective
    critic = config.recipe.critic
    values = zeros[..., None].repeat(updater.network.heads, -1) if critic and critic.per_reward else zeros
    outputs = {p + n: values if n == "values" else zeros for p in ("", "old_", "ref_") for n in objective.outputs}
    outputs = {name: x for name, x in outputs.items() if not name.endswith("hidden")}
    arrays = updater.derive(rollouts, outputs | {GRAD_NORMS: ones}, objective.first_memory(1), 1, jax.random.key(0))
    arrays |= jax.device_get(objective.before_update(arrays))
    (*inputs, shared), options = next(batches := updater.summed.micro_inputs(rollouts, arrays, skip_rows=False))
    if next(batches, None):
        phase.held["gradient"] = bytes_per_device(state["params"])  # the sum so far
    settings = updater.optimizer.arguments(1)
    hollow = updater.policy.model
    # Models that readouts borrow are taken to be like the policy.
    like = weights_lib.filled(hollow, weights_lib.layout(hollow, mesh))
    updater.lent = dict.fromkeys(updater.network.others - {DELAYED}, like)
    if updater.lent:
        phase.held["other models"] = bytes_per_device(updater.lent)
    with jax.set_mesh(mesh):
        weights = state["params"], updater.fixed(state)
        gradient, _ = phase.run(
            "gradient", "gradient", updater.summed.of_micro_batch, *weights, *_on_lanes(inputs, mesh), shared, **options
        )
        phase.held["gradient"] = bytes_per_device(gradient)
        phase.run("optimiser", None, optimizers.apply, state["params"], state["optimizer"], gradient, settings)
    phase.programs["gradient"]["micro_batch_tokens"] = inputs[0].tokens.shape[1]


def _on_lanes(tree: Any, mesh: Mesh) -> Any:
    sharding = NamedSharding(mesh, jax.P(meshes.LANES))
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype), sharding=sharding), tree
    )
