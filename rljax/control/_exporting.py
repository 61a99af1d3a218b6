"""Writing a trained agent with `jax.export`, as files that need only JAX to run."""

import json
import pathlib
from typing import Any

import jax
import numpy as np

from rljax.control._acting import KEY, REWARD, Acting, Reads
from rljax.control.simulators._descriptions import describe
from rljax.control.simulators._spaces import structure_of
from rljax.control.specs import map_parts
from rljax.errors import require
from rljax.types import Tree

PLATFORMS = ("cpu", "cuda", "tpu")
# `models/hf/output_folder.py` knows these names too, to replace an earlier export.
_ACT = "agent.jaxexport"
_FIRST_MEMORY = "agent_memory.jaxexport"
_DESCRIPTION = "agent.json"
_USAGE = "agent_usage.py"

_INPUTS = {
    "observation": "One observation, just as the environment gives it. See observation_space.",
    "memory": f"What the last call returned. At an episode's start, what {_FIRST_MEMORY} returns.",
    "reward": "The reward for the last action, as a float32. At an episode's start it is not read.",
    "key": "Two uint32 numbers, drawn at random for each call.",
}
_OUTPUTS = {
    "action": "One action, in the environment's own units. See action_space.",
    "memory": "A tuple of arrays, for the next call.",
}


def write(acting: Acting, folder: pathlib.Path, origin: dict[str, object]) -> None:
    """Writes the agent's files into an empty folder. `origin` says what it is, and begins its description."""
    restored = acting.restored
    reads = acting.reads
    spaces = {"observation_space": describe(restored.encoder.space), "action_space": describe(restored.action_space)}
    require(
        all(spaces.values()),
        f"An agent for the spaces {restored.encoder.space} and {restored.action_space} cannot be exported. Each must "
        "be a Box, Discrete, MultiDiscrete or MultiBinary, or a Tuple of those, or a Dict of those under text keys.",
    )
    inputs = _inputs(acting)
    programs = _programs(acting, inputs)

    description = origin | {"explores": acting.explore, "jax": jax.__version__, "platforms": PLATFORMS}
    description["inputs"] = {name: _INPUTS[name] for name in inputs}
    description["outputs"] = _OUTPUTS if reads.carried else {"action": _OUTPUTS["action"]}
    files = {name: bytes(program.serialize()) for name, program in programs.items()}
    files[_DESCRIPTION] = json.dumps(description | spaces, indent=2).encode() + b"\n"
    files[_USAGE] = _usage(reads).encode()
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)


def _inputs(acting: Acting) -> dict[str, Tree]:
    """The shapes of the inputs that the agent reads, by name. Most read only an observation."""
    inputs = {"observation": map_parts(_as_jax_takes_it, structure_of(acting.restored.encoder.space))}
    if acting.reads.carried:  # as a tuple, since rljax's classes will not be there to be read into
        inputs["memory"] = tuple(map(_as_jax_takes_it, jax.tree.leaves(jax.eval_shape(acting.start))))
    if acting.reads.reward:
        inputs["reward"] = REWARD
    if acting.reads.key:
        inputs["key"] = KEY
    return inputs


def _programs(acting: Acting, inputs: dict[str, Tree]) -> dict[str, jax.export.Exported]:
    """The exported functions, by the names of their files."""

    def first_memory() -> Tree:
        return tuple(jax.tree.leaves(acting.start()))

    def act(observation: Tree, **given: Any) -> Tree:
        frame = acting.restored.encoder.encode(jax.tree.map(lambda array: array[None], observation))
        carried = acting.start()
        if "memory" in given:
            carried = jax.tree.unflatten(jax.tree.structure(carried), given["memory"])
        reward = given.get("reward", np.float32(0))
        key = given.get("key", np.zeros(KEY.shape, KEY.dtype))
        action, carried = acting.act(frame, carried, reward, key)
        return (action, tuple(jax.tree.leaves(carried))) if "memory" in given else action

    keywords = dict(inputs)
    observation = keywords.pop("observation")
    programs = {_ACT: jax.export.export(jax.jit(act), platforms=PLATFORMS)(observation, **keywords)}
    if "memory" in inputs:
        _check_memory_keeps_its_form(inputs["memory"], programs[_ACT])
        programs[_FIRST_MEMORY] = jax.export.export(jax.jit(first_memory), platforms=PLATFORMS)()
    return programs


def _as_jax_takes_it(like: Any) -> jax.ShapeDtypeStruct:
    """The shape and type of a space's values, or of an array. JAX narrows an argument of 64 bits to 32."""
    dtype = jax.dtypes.canonicalize_dtype(like.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(like.shape, dtype)


def _check_memory_keeps_its_form(first: Any, program: jax.export.Exported) -> None:
    _, later = jax.tree.unflatten(program.out_tree, program.out_avals)
    require(
        [(like.shape, like.dtype) for like in first] == [(like.shape, like.dtype) for like in later],
        "To be exported, an agent's act must return a memory with the shapes and types that its first_memory gives.",
    )


def _usage(reads: Reads) -> str:
    """A script that plays an episode, with only the arguments that this agent takes."""
    import jinja2

    return jinja2.Template(_USAGE_TEMPLATE, trim_blocks=True, keep_trailing_newline=True).render(
        reads=reads, act=_ACT, first_memory=_FIRST_MEMORY, description=_DESCRIPTION
    )


_USAGE_TEMPLATE = '''\
"""How to call the agent in this folder, which {{ description }} describes. It needs: pip install jax flatbuffers"""

import pathlib

import jax
import numpy as np

FOLDER = pathlib.Path(__file__).parent
act = jax.jit(jax.export.deserialize((FOLDER / "{{ act }}").read_bytes()).call)
{% if reads.carried %}
first_memory = jax.export.deserialize((FOLDER / "{{ first_memory }}").read_bytes()).call
{% endif %}


def play(env, seed=None):
    """Plays one episode of a Gymnasium environment, and gives its return."""
    observation, _ = env.reset(seed=seed)
{% set arguments = ["observation"] %}
{% if reads.carried %}
{% set arguments = arguments + ["memory=memory"] %}
    memory = first_memory()
{% endif %}
{% if reads.reward %}
{% set arguments = arguments + ["reward=np.float32(reward)"] %}
    reward = 0.0
{% endif %}
{% if reads.key %}
{% set arguments = arguments + ["key=rng.integers(2**32, size=2, dtype=np.uint32)"] %}
    rng = np.random.default_rng(seed)
{% endif %}
    total = 0.0
    while True:
        {{ "action, memory" if reads.carried else "action" }} = act({{ arguments | join(", ") }})
        action = jax.tree.map(lambda array: np.array(array)[()], action)  # from JAX's arrays to NumPy's
        observation, reward, terminated, truncated, _ = env.step(action)
        total += reward
        if terminated or truncated:
            return total
'''
