"""The environments of the package verifiers, which are agents: they call the model themselves."""

import atexit
import contextlib
import importlib
import itertools
import json
import os
import signal
import urllib.parse
from collections.abc import Iterator
from typing import Any

import pydantic

from rljax.data.json_rows import Row
from rljax.envs._calling import call_blocking
from rljax.envs.adapters._chat_endpoint import MODEL
from rljax.envs.adapters._external_agent import ExternalAgent
from rljax.envs.adapters._held_out import every_tenth_held_out
from rljax.errors import Unavailable, UsageError, require
from rljax.extras import library

_MOST_TASKS = 65536  # of a taskset that never ends


def verifiers(name: object, *, args: str = "{}") -> ExternalAgent:
    """Wraps an environment of the package verifiers.

    Args:
      name: an environment that is already loaded, or the id of an installed one. Its module has either
        `load_environment`, which needs verifiers 0.3, or a `Taskset` of `verifiers.v1`.
      args: in JSON, the arguments of `load_environment`, or else the rest of verifiers' `EnvConfig`.
    """
    require(name, "Set env.name to the id of an installed verifiers environment.")
    package = library("verifiers")
    if not isinstance(name, str):
        return _Rubric(name) if hasattr(name, "run_rollout") else _Taskset(name)
    try:
        settings = dict(json.loads(args))
        module = importlib.import_module(name.split("/")[-1].replace("-", "_"))
        if not hasattr(module, "load_environment"):
            return _Taskset(_load_taskset(name, settings))
        require(
            hasattr(package, "load_environment"), f"{name} needs an earlier verifiers: pip install 'verifiers<0.4'."
        )
        with _keeping_signals():
            return _Rubric(package.load_environment(name, **settings))
    except UsageError:
        raise
    except (ImportError, ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"The verifiers environment {name!r} cannot be loaded with {args}: {error}") from error


class _Rubric(ExternalAgent):
    """An environment of verifiers 0.3 or earlier, which a rubric scores. The package runs its teardown at exit."""

    def __init__(self, env: Any):
        require(
            not getattr(env, "requires_group_rollouts", False),
            "This environment scores a group of episodes together, where rljax scores each alone.",
        )
        self.env = env
        super().__init__(self._play)

    def tasks(self, split: str) -> list[Row]:
        data = self.env.get_dataset() if split == "train" else self.env.get_eval_dataset()
        return [{"prompt": row["prompt"], "input": json.dumps(row)} for row in data]

    async def _play(self, task: Row, base_url: str, api_key: str) -> float:
        openai = library("openai")
        http = openai.DefaultAsyncHttpxClient(trust_env=False)  # a proxy would see what OPENAI_* variables add
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key, timeout=None, http_client=http) as inner:
            client = library("verifiers.clients").OpenAIChatCompletionsClient(inner)
            row = json.loads(task["input"]) if "input" in task else {"example_id": 0} | task
            output = await self.env.run_rollout(row, client, MODEL, {})
        # After other errors, such as a malformed tool call, the environment has scored what the model did.
        error = output.get("error")
        if error and error["error"] in _subclass_names(library("verifiers").InfraError):
            raise Unavailable(error["error_chain_repr"])
        return output["reward"]


class _Taskset(ExternalAgent):
    """An environment of `verifiers.v1`. The reward is the sum over the traces of the one role that the policy plays."""

    def __init__(self, env: Any):
        self.env = env
        agent_config = library("verifiers.v1").AgentConfig
        # The policy plays each role that has no client of its own.
        self.roles = [name for name, value in env.config if isinstance(value, agent_config) and value.client is None]
        require(
            len(self.roles) == 1,
            f"An episode has one reward, so the policy can play one role, and here it would play {self.roles}. In "
            "env.make.args, give each other role a model and a client of its own.",
        )
        self.all_tasks = list(itertools.islice(env.taskset, _MOST_TASKS if env.taskset.INFINITE else None))
        serving = contextlib.AsyncExitStack()
        call_blocking(serving.enter_async_context, env.serving())
        atexit.register(call_blocking, serving.aclose)
        super().__init__(self._play)

    def tasks(self, split: str) -> list[Row]:
        rows = [
            {"prompt": [{"role": "user", "content": task.key}], "index": index}
            for index, task in enumerate(self.all_tasks)
        ]
        return every_tenth_held_out(rows, split)

    async def _play(self, task: Row, base_url: str, api_key: str) -> float:
        clients = library("verifiers.v1.clients")
        variable = f"RLJAX_API_KEY_{api_key}"
        os.environ[variable] = api_key  # the only way in which it takes one
        try:
            context = clients.ModelContext(MODEL, clients.EvalClientConfig(base_url=base_url, api_key_var=variable))
            episode = await self.env.run_episode(self.all_tasks[task["index"]], context)
        finally:
            del os.environ[variable]
        if not episode.ok:
            errors = list(episode.errors)
            for trace in episode.traces:
                errors += trace.errors
            # A message may be a traceback, which has the cause at its end.
            raise RuntimeError("; ".join(f"{error.type}: {error.message[-500:]}" for error in errors))
        return sum(trace.reward for trace in episode.traces if trace.agent.name in self.roles)


def _subclass_names(kind: type) -> set[str]:
    """The names of a class and of all that derive from it."""
    return {kind.__name__}.union(*map(_subclass_names, kind.__subclasses__()))


def _load_taskset(name: str, settings: dict[str, Any]) -> Any:
    """Loads a v1 environment. Its default runtime is a cloud service, which is used only if the user names it."""
    loaders = library("verifiers.v1.utils.loaders")
    v1 = library("verifiers.v1")
    config = loaders.resolve_env_config(settings | {"taskset": {"id": name} | settings.get("taskset", {})})
    for role, agent in config:
        in_the_cloud = isinstance(agent, v1.AgentConfig) and isinstance(agent.runtime, v1.PrimeConfig)
        if in_the_cloud and "runtime" not in settings.get(role, {}):
            harness = loaders.load_harness(config.agent_harnesses()[role])
            with_docker = json.dumps({role: {"runtime": {"type": "docker"}}})
            only_chat = json.dumps({role: {"harness": {"id": "null"}}})
            require(
                not harness.EXECUTES_CODE,
                f"The harness {harness.config.id!r} runs the model's commands. In env.make.args, give it a runtime, as "
                f"{with_docker}, or let it only chat: {only_chat}.",
            )
            agent.runtime = v1.SubprocessConfig()
    _keep_primes_key_for_prime(config)
    return loaders.load_environment(config)


def _keep_primes_key_for_prime(config: Any) -> None:
    """Edits a config, at any depth, so that PRIME_API_KEY goes only to Prime's own server.

    The package would send it to any role's or judge's server that names no variable of its own.
    """
    v1 = library("verifiers.v1")
    if isinstance(config, v1.BaseClientConfig) and config.api_key_var == "PRIME_API_KEY":
        primes = urllib.parse.urlsplit(v1.BaseClientConfig().base_url)
        given = urllib.parse.urlsplit(config.base_url)
        if (given.scheme, given.netloc) != (primes.scheme, primes.netloc):
            config.api_key_var = "RLJAX_NO_KEY"
    if isinstance(config, pydantic.BaseModel):
        config = dict(config)
    if isinstance(config, dict):
        config = list(config.values())
    if isinstance(config, list | tuple):
        for part in config:
            _keep_primes_key_for_prime(part)


@contextlib.contextmanager
def _keeping_signals() -> Iterator[None]:
    """Restores the signal handlers on leaving. An environment's own exit at once, where a run has to save first."""
    earlier = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
