"""The verdict on one config, and the search for settings that would fit."""

import contextlib
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

from ml_collections import ConfigDict

from rljax import mesh as meshes
from rljax.config import override
from rljax.errors import UsageError, require
from rljax.learners import text
from rljax.planning import _programs
from rljax.planning._compiler import Overflow, Phase, bytes_per_device, devices_of
from rljax.policies import DecoderPolicy
from rljax.policies.making import lighter_weights, without_tokenizer
from rljax.policies.placement import Placement

log = logging.getLogger("rljax")

_USABLE = 0.96  # of a chip's memory; its runtime keeps the rest


def plan(config: ConfigDict, topology: str, *, prompt_tokens: int = 0) -> dict[str, Any]:
    """Compiles an experiment's sampling and update, without running them. Of the model, it reads only config.json.

    Args:
      config: from an experiment's `get_config`.
      topology: a TPU slice such as "v5e:4x4", or "local" for the devices at hand.
      prompt_tokens: the longest prompt; by default `data.max_prompt_tokens`. Every response is taken at full length.

    Returns:
      JSON values, among them "bytes_per_device" and "fits". docs/scaling.md describes them all.
    """
    require(prompt_tokens >= 0, f"prompt_tokens must be 0 or more, not {prompt_tokens}.")
    samples = config.recipe.kind == "prompts" and not config.recipe.scorer
    require(samples, "rljax plan covers only the methods that sample from a language model, and train it.")
    require(not config.model.make, "rljax plan covers only rljax's decoder, not a module of your own.")
    text.check_sizes(config)
    policy = without_tokenizer(config.model)
    room = policy.room_for_prompts(config.rollout.max_new_tokens)
    planner = _Planner(policy, devices_of(topology), min(prompt_tokens or config.data.max_prompt_tokens, room))
    phases = {name: planner.phase(config, name) for name in ("update", "sampling")}
    placement = planner.placement(config)
    needed = max(map(_size, phases.values()))
    fits = needed <= planner.capacity
    changes = {} if fits else planner.search(config, phases)
    return {
        "topology": topology,
        "devices": len(planner.devices),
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


def _size(phase: Phase) -> int:
    return sum(phase.peak.values())


class _Planner:
    def __init__(self, policy: DecoderPolicy, devices: Sequence[Any], prompt_tokens: int):
        self.policy = policy
        self.devices = devices
        self.prompt_tokens = prompt_tokens
        self.capacity = int(_USABLE * meshes.whole_memory(devices[0]))

    def placement(self, config: ConfigDict) -> Placement:
        return Placement.of(config, self.policy.model, self.devices)

    def phase(self, config: ConfigDict, name: str) -> Phase:
        placement = self.placement(config)
        trainer = text.trainer_of(config, self.policy, placement.training)
        state = trainer.abstract_state()
        phase = Phase(_programs.held(state) if name == "update" or placement.shares_devices else {})
        if name == "update" and config.staleness and placement.shares_devices:
            phase.held["weights for sampling"] = bytes_per_device(placement.sampling_layout(self.policy.model))
        phase.note({"gradient": bytes_per_device(state.params)} if name == "update" else {})
        if _size(phase) <= self.capacity:  # otherwise there is no point in compiling
            log.info(f"Compiling the {name} for {len(self.devices)} x {self.devices[0].device_kind}")
            with contextlib.suppress(Overflow):
                if name == "update":
                    _programs.update(phase, config, trainer, self.policy.model, self.prompt_tokens)
                else:
                    _programs.sample(phase, config, self.policy.model, placement, self.prompt_tokens)
                phase.complete = True
        return phase

    def search(self, config: ConfigDict, phases: dict[str, Phase]) -> dict[str, int]:
        """Settings under which both phases are known to fit, or none if a few tries find none."""
        changes: dict[str, int] = {}
        for name, phase in phases.items():
            config = override(config, changes)
            if changes:
                phase = self.phase(config, name)
            if _size(phase) <= self.capacity:
                continue
            for change in self._candidates(config, name, phase):
                with contextlib.suppress(UsageError):  # a mesh that does not divide the slice
                    if _size(self.phase(override(config, change), name)) <= self.capacity:
                        changes |= change
                        break
            else:
                return {}
        return changes

    def _candidates(self, config: ConfigDict, name: str, phase: Phase) -> Iterator[dict[str, int]]:
        """From the cheapest in speed to the dearest."""
        placement = self.placement(config)
        heads = self.policy.model.architecture.heads
        mesh = placement.training if name == "update" else placement.sampling
        fsdp, tp = ("mesh.fsdp", "mesh.tp") if name == "update" else ("mesh.sampling_fsdp", "mesh.sampling_tp")
        most = math.gcd(heads, mesh.size)
        wider = [n for n in (mesh.shape["tp"], 2 * mesh.shape["tp"], 4 * mesh.shape["tp"]) if most % n == 0]
        if name == "update":
            tokens = phase.programs.get("gradient", {}).get("micro_batch_tokens", 1 << 30)
            row = self.prompt_tokens + config.rollout.max_new_tokens
            batch = {"compute.micro_batch_tokens": min(tokens, row) // 2}  # one row, with each layer run twice
        else:
            batch = {"rollout.slots": max(phase.programs.get("decode", {}).get("slots", 32) // 4, 1)}
        spread = [{fsdp: mesh.size // n, tp: n} for n in wider if mesh.size // n != mesh.shape["fsdp"]]
        yield from [*spread[:1], batch, *(change | batch for change in spread)]

    def advice(self, config: ConfigDict, changes: dict[str, int]) -> str:
        if changes:
            return "It fits with " + " ".join(f"--config.{key}={value}" for key, value in changes.items())
        whole = text.trainer_of(config, self.policy, meshes.single()).abstract_state()
        least = math.ceil(bytes_per_device((whole, whole.params)) / self.capacity)
        lighter = " ".join(lighter_weights(config.model))
        return (
            f"No mesh or micro-batch that was tried fits. Weights, optimiser state and gradient alone fill {least} "
            f"such chips. Plan for more of them, or shorter rows{', or with ' * bool(lighter)}{lighter}."
        )
