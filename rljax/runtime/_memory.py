"""Saying which setting to change when a device runs out of memory."""

import contextlib
import traceback
from collections.abc import Iterator

import jax
from ml_collections import ConfigDict

from rljax.errors import UsageError
from rljax.policies.making import lighter_weights
from rljax.runtime.trained import is_denoiser

# The compiler's words for a kernel that asks for too much of a GPU's or a TPU's on-chip memory.
_ON_CHIP = ("shared memory", "memory space vmem", "memory space smem")


@contextlib.contextmanager
def advising(config: ConfigDict) -> Iterator[None]:
    """Turns a device's out-of-memory error into a UsageError that names the settings to change."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # jax raises the second outside jit
        if not str(error).startswith("RESOURCE_EXHAUSTED"):
            raise
        if any(sign in str(error).lower() for sign in _ON_CHIP):
            error.add_note("A kernel does not fit this device, whatever the batch's size. Please report it.")
            raise
        called = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
        reason = " ".join(str(error).split())[:200]
        raise UsageError(f"The device ran out of memory{_advice(config, called)} ({reason})") from error


def _advice(config: ConfigDict, called: set[str]) -> str:
    """Returns the rest of the message. The functions that were `called` show what the learner was doing."""
    if config.recipe.kind == "control":
        return ". Lower seeds or rollout.envs."
    if is_denoiser(config):
        steps = max(config.compute.micro_batch_tokens // 2, 1) if config.compute.micro_batch_tokens else 16
        return f". Try --config.compute.micro_batch_tokens={steps}, the steps of denoising that a device runs at once."
    weights = " ".join(lighter_weights(config.model)) or "a smaller model, or more devices"
    if "update" in called:
        tokens = max(config.compute.micro_batch_tokens // 2, 1) if config.compute.micro_batch_tokens else 512
        first = f" in the update. Try --config.compute.micro_batch_tokens={tokens}, which leaves the gradient as it is."
    elif called & {"snapshot", "collect", "evaluate"}:
        slots = max((config.rollout.slots or 16) // 2, 1)
        first = f" while sampling or scoring. Try --config.rollout.slots={slots}."
    else:
        return f" for the weights. Try {weights}."
    return (
        f"{first} If that is not enough, lower rollout.max_new_tokens or data.max_prompt_tokens, or start a new "
        f"workdir with {weights}. `rljax plan --topology=local` estimates without running."
    )
