"""OpenEnv's environments, through its own client."""

import asyncio
import dataclasses
import json
import re
from typing import Any

import requests

from rljax.chat import read_text
from rljax.data.json_rows import Row
from rljax.envs.protocol import Step, called
from rljax.errors import Unavailable, UsageError, require
from rljax.extras import library
from rljax.rewards.credentials import Credentials

_MCP_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")
_FENCE = re.compile(r"\A```\w*\n(.*)```\Z", re.DOTALL)


@dataclasses.dataclass
class OpenEnv:
    """The environment that a server runs at the address `name`. Each episode has a session of its own.

    Observations are shown as JSON. A reply is the action as JSON, or just the text where that is all an action needs.
    A server with MCP tools gets tool calls instead, and a reply without one ends the episode. An action that does not
    fit the schema is told so. A row's column "reset" holds further arguments for `reset`, besides the seed.

    Attributes:
      sessions: how many episodes run at once. The server's `max_concurrent_envs` must be at least this.
    """

    name: str = dataclasses.field(repr=False)  # it may hold a password
    _: dataclasses.KW_ONLY
    sessions: int = 1

    def __post_init__(self) -> None:
        require(re.match("https?://", self.name), "Set env.name to an OpenEnv server, such as http://localhost:8000.")
        require(self.sessions > 0, f"sessions must be at least 1, not {self.sessions}.")
        self.client = library("openenv.core").GenericEnvClient
        # A password travels in a header, since the clients quote the address in their errors.
        credentials = Credentials.of(self.name, key_variable="")
        self.url = credentials.url.rstrip("/")
        self.headers = {"Authorization": credentials.authorization} if credentials.authorization else {}
        try:
            (answer := requests.get(f"{self.url}/schema", headers=self.headers, timeout=30)).raise_for_status()
            self.schema = answer.json()["action"]
        except (requests.RequestException, KeyError) as error:
            raise UsageError(f"No OpenEnv server answers at {self.url}: {error}") from error
        self.tools = called(self._tools) if self.schema.get("title") in _MCP_ACTIONS else []
        fields = {name: x for name, x in self.schema.get("properties", {}).items() if name != "metadata"}
        needed = self.schema.get("required") or list(fields)
        self.text = needed[0] if len(needed) == 1 and fields[needed[0]].get("type") == "string" else None
        form = f"a JSON object with this schema: {json.dumps(self.schema | {'properties': fields})}"
        form = f"your {self.text} and nothing else." if self.text else form
        self.prompt = [{"role": "system", "content": "Use the tools." if self.tools else f"Reply with {form}"}]

    async def reset(self, task: Row, seed: int) -> Step:
        client, result = await self._open("reset", **{"seed": seed} | (task.get("reset") or {}))
        return Step(client, _shown(result.observation), done=result.done)

    async def step(self, client: Any, action: str) -> Step:
        if not self.tools:
            return await self._send(client, self._action(read_text(action).answer.strip()))
        steps = []
        for call in read_text(action, self.tools).calls:
            payload = call if isinstance(call, str) else dict(type="call_tool", tool_name=call[0], arguments=call[1])
            steps.append(await self._send(client, payload))
            if steps[-1].done:
                break
        seen = [{"role": "tool", "content": x.observation} for x in steps]
        done = not steps or steps[-1].done
        return Step(client, seen or "", sum(x.reward for x in steps), done, legal=all(x.legal for x in steps))

    async def close(self, client: Any) -> None:
        await client.close()

    def _action(self, reply: str) -> dict[str, Any] | str:
        """Or what is wrong with it."""
        try:
            action = json.loads(_FENCE.sub(r"\1", reply))
        except (ValueError, RecursionError):
            action = None
        if self.text and not (isinstance(action, dict) and self.text in action):
            return {self.text: reply}
        return action if isinstance(action, dict) else "the reply must be a JSON object"

    async def _send(self, client: Any, action: dict[str, Any] | str) -> Step:
        if isinstance(action, str):
            return Step(client, f"Error: {action}.", legal=False)
        try:
            result = await client.step(action)
        except RuntimeError as error:
            if "VALIDATION_ERROR" not in str(error):
                raise
            return Step(client, "Error: the action does not fit the schema.", legal=False)
        legal = not (self.tools and result.observation.get("error"))
        seen = _tool_result(result.observation) if self.tools else _shown(result.observation)
        return Step(client, seen, result.reward or 0.0, result.done, legal=legal)

    async def _tools(self) -> list[dict[str, Any]]:
        client, result = await self._open("step", action={"type": "list_tools"})
        await client.close()
        functions = (
            dict(name=x["name"], description=x["description"], parameters=x["input_schema"])
            for x in result.observation["tools"]
        )
        return [{"type": "function", "function": x} for x in functions]

    async def _open(self, method: str, /, **arguments: Any) -> tuple[Any, Any]:
        """A new session, and the result of its first call. A server frees a session shortly after it was closed."""
        for pause in (0.05, 0.2, 1.0, 3.0):
            client = self.client(self.url, headers=self.headers, message_timeout_s=None)  # env.timeout applies
            try:
                await client.__aenter__()
                return client, await getattr(client, method)(**arguments)
            except BaseException as error:
                await client.close()
                if "CAPACITY_REACHED" not in str(error):
                    raise
            await asyncio.sleep(pause)
        raise Unavailable("The server has no free session. Raise its max_concurrent_envs, or lower env.make.sessions.")


def _shown(observation: dict[str, Any]) -> str:
    """Metadata is left out, since it is for logs, and may hold the answer."""
    return json.dumps({key: x for key, x in observation.items() if key != "metadata"}, ensure_ascii=False)


def _tool_result(observation: dict[str, Any]) -> str:
    if error := observation.get("error"):
        return f"Error: {error['message']}"
    result = observation.get("result")
    parts = result.get("content") if isinstance(result, dict) else None
    return "\n".join(x.get("text", "") for x in parts) if isinstance(parts, list) else _shown(observation)
