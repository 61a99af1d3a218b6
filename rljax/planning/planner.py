"""Deciding whether a config fits a device's memory, and searching for settings that would."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any

import jax
from ml_collections import ConfigDict

from rljax import mesh as meshes
from rljax.config import override
from rljax.errors import UsageError, require
from rljax.learners import text
from rljax.models import weights as weights_lib
from rljax.planning import _programs
from rljax.planning._compiler import Overflow, Phase, bytes_per_device, devices_of
from rljax.policies import DecoderPolicy
from rljax.policies.making import lighter_weights, without_tokenizer
from rljax.policies.placement import Placement
from rljax.runtime import transfer
from rljax.training.objective import denoises

log = logging.getLogger("rljax")

_USABLE = 0.96  # of a device's memory; its runtime and the gaps between arrays take the rest


def plan(config: ConfigDict, topology: str, *, prompt_tokens: int = 0) -> dict[str, Any]:
    """Compiles an experiment's sampling and update, without running them. Of the model, it reads only config.json.

    Args:
      config: from an experiment's `get_config`.
      topology: cards such as "gpu:L4" or "gpu:H100x8", a TPU slice such as "v5e:4x4", or "local" for those at hand.
      prompt_tokens: the longest prompt; by default `data.max_prompt_tokens`. Every response is taken at full length.

    Returns:
      JSON values, among them "bytes_per_device" and "fits". docs/scaling.md describes them all.
    """
    require(prompt_tokens >= 0, f"prompt_tokens must be 0 or more, not {prompt_tokens}.")
    require(
        not denoises(config.recipe),
        "rljax plan covers only language models, and this config trains a denoiser. To see whether it fits, train "
        "with --config.steps=2. If it does not, lower compute.micro_batch_tokens, which counts steps of denoising.",
    )
    trains_on_samples = config.recipe.kind == "prompts" and not config.recipe.scorer
    require(trains_on_samples, "rljax plan covers only the methods that sample from a language model, and train it.")
    require(not config.model.make, "rljax plan covers only rljax's decoder, not a module of your own.")
    text.check_sizes(config)
    devices = devices_of(topology)
    policy = without_tokenizer(config.model, devices[0])
    room = policy.room_for_prompts(config.rollout.max_new_tokens)
    prompt_tokens = min(prompt_tokens or config.data.max_prompt_tokens, room)

    planner = _Planner(policy, devices, prompt_tokens)
    phases = {name: planner.phase(config, name) for name in ("update", "sampling")}
    placement = planner.placement(config)
    needed = max(phase.peak_bytes for phase in phases.values())
    fits = needed <= planner.capacity
    changes = {} if fits else planner.search(config, phases)
    return {
        "topology": topology,
        "devices": len(planner.devices),
        "dtype": policy.model.dtype.name,
        "bytes_per_device": needed,
        "capacity_bytes": planner.capacity,
        "fits": fits,
        "exact": all(phase.complete for phase in phases.values()),
        "prompt_tokens": planner.prompt_tokens,
        "mesh": {"update": dict(placement.training.shape), "sampling": dict(placement.sampling.shape)},
        "memory": {name: phase.peak for name, phase in phases.items()},
        "programs": {name: program for phase in phases.values() for name, program in phase.programs.items()},
        "would_fit": changes or None,
        "advice": None if fits else planner.advice(config, changes),
    }


class _Planner:
    """Measures the two phases of a step, "update" and "sampling", for one model on some devices."""

    def __init__(self, policy: DecoderPolicy, devices: Sequence[jax.Device], prompt_tokens: int):
        self.policy = dataclasses.replace(policy, longest_prompt=prompt_tokens)
        self.devices = devices
        self.prompt_tokens = prompt_tokens
        self.capacity = int(_USABLE * meshes.whole_memory(devices[0]))

    def placement(self, config: ConfigDict) -> Placement:
        return Placement.of(config, self.policy.model, self.devices)

    def fits(self, phase: Phase) -> bool:
        return phase.peak_bytes <= self.capacity

    def phase(self, config: ConfigDict, name: str) -> Phase:
        """Compiles the programs of a phase, and returns the account of their memory."""
        placement = self.placement(config)
        trainer = text.trainer_of(config, self.policy, placement.training)
        state = trainer.abstract_state()
        if name == "update":
            phase = Phase(_programs.held(state))
            if config.staleness and placement.shares_devices:
                phase.held["weights for sampling"] = bytes_per_device(placement.sampling_layout(self.policy.model))
            phase.note({"gradient": bytes_per_device(state.params)})
        else:
            phase = Phase(_programs.held(state) if placement.shares_devices else {})
            phase.note({})
        if not placement.shares_devices:  # as between processes, since a topology of cards does not name its hosts
            phase.note(self._while_sending(placement, name))
        if not self.fits(phase):  # there is no point in compiling
            return phase

        log.info(f"Compiling the {name} for {len(self.devices)} x {self.devices[0].device_kind}")
        with contextlib.suppress(Overflow):
            if name == "update":
                _programs.update(phase, config, trainer, self.policy.model, self.prompt_tokens)
            else:
                _programs.sample(phase, config, self.policy.model, placement, self.prompt_tokens)
            phase.complete = True
        return phase

    def _while_sending(self, placement: Placement, name: str) -> dict[str, int]:
        """What a device has, besides what it holds, while the weights go from the trainers to the samplers."""
        targets = placement.sampling_layout(self.policy.model)
        sources = weights_lib.layout(self.policy.model, placement.training)
        parts = {"weights under way": transfer.bytes_under_way(sources, targets)}
        if name == "sampling":
            parts["weights for reading prompts"] = bytes_per_device(targets)
        return parts

    def search(self, config: ConfigDict, phases: dict[str, Phase]) -> dict[str, int]:
        """Returns changes to the config under which both phases fit, or nothing if a few tries find none."""
        changes: dict[str, int] = {}
        for name, phase in phases.items():
            if changes:  # what made the update fit may have changed the sampling too
                config = override(config, changes)
                phase = self.phase(config, name)
            if self.fits(phase):
                continue
            change = self._first_that_fits(config, name, phase)
            if not change:
                return {}
            changes |= change
        return changes

    def _first_that_fits(self, config: ConfigDict, name: str, phase: Phase) -> dict[str, int]:
        for change in self._candidates(config, name, phase):
            with contextlib.suppress(UsageError):  # a mesh that does not divide the slice
                if self.fits(self.phase(override(config, change), name)):
                    return change
        return {}

    def _candidates(self, config: ConfigDict, name: str, phase: Phase) -> list[dict[str, int]]:
        """Returns changes that may make a phase fit, beginning with those that cost the least speed."""
        placement = self.placement(config)
        if name == "update":
            mesh = placement.training
            prefix = "mesh."
            tokens = phase.programs.get("gradient", {}).get("micro_batch_tokens", 1 << 30)
            row = self.prompt_tokens + config.rollout.max_new_tokens
            smaller_batch = {"compute.micro_batch_tokens": min(tokens, row) // 2}  # one row, with each layer run twice
        else:
            mesh = placement.sampling
            prefix = "mesh.sampling_"
            slots = phase.programs.get("decode", {}).get("slots", 32)
            smaller_batch = {"rollout.slots": max(slots // 4, 1)}

        # Meshes that shard the weights over all the devices, with ever more tensor parallelism.
        widest_tp = math.gcd(self.policy.model.architecture.heads, mesh.size)
        sharded = []
        for factor in (1, 2, 4):
            tp = factor * mesh.shape["tp"]
            fsdp = mesh.size // tp
            if widest_tp % tp == 0 and fsdp != mesh.shape["fsdp"]:
                sharded.append({f"{prefix}fsdp": fsdp, f"{prefix}tp": tp})
        return [*sharded[:1], smaller_batch, *(change | smaller_batch for change in sharded)]

    def advice(self, config: ConfigDict, changes: dict[str, int]) -> str:
        """Says what to do about a config that does not fit, given the `changes` that `search` found."""
        if changes:
            return "It fits with " + " ".join(f"--config.{key}={value}" for key, value in changes.items())
        unsharded = text.trainer_of(config, self.policy, meshes.single()).abstract_state()
        gradient = unsharded.params
        chips = math.ceil(bytes_per_device((unsharded, gradient)) / self.capacity)
        remedies = "Plan for more of them, or shorter rows"
        lighter = lighter_weights(config.model, self.devices[0])
        if lighter:
            remedies += f", or with {' '.join(lighter)}"
        return (
            f"No mesh or micro-batch that was tried fits. Weights, optimiser state and gradient alone fill {chips} "
            f"such devices. {remedies}."
        )
