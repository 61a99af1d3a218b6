"""OpenAI's chat endpoint, on loopback. A request waits in its key's inbox until someone answers it."""

import asyncio
import dataclasses
import functools
import json
import logging
import secrets
import socket
from typing import Any

from aiohttp import web

from rljax.chat import read_text
from rljax.chat.contexts import Request
from rljax.chat.messages import calls_of, standard
from rljax.chat.tools import read_template_args, read_tools
from rljax.data.values import messages
from rljax.envs.protocol import Action

log = logging.getLogger("rljax")

MODEL = "policy"
_MOST_BYTES = 32 << 20
_MOST_CHOICES = 64
# They would change the distribution, which has to be the one that is trained. Each has the value that changes nothing.
_NOT_APPLIED: dict[str, Any] = dict(temperature=None, top_p=1, frequency_penalty=0, presence_penalty=0, logprobs=False)
_NOT_APPLIED |= dict(logit_bias={}, response_format={"type": "text"}, tool_choice="auto")


@dataclasses.dataclass
class Asked:
    request: Request
    answer: asyncio.Future[tuple[dict[str, Any], Action] | None]  # a message and its source; None for a refusal


class Inbox(asyncio.Queue[Asked | None]):
    """One episode's requests, which need its `key`."""

    def __init__(self, endpoint: "Endpoint"):
        super().__init__()
        self.endpoint = endpoint
        self.key = secrets.token_hex(16)
        self.refusing = False
        self.unanswered: list[Asked] = []
        endpoint.inboxes[self.key] = self

    async def ask(self, request: Request) -> tuple[dict[str, Any], Action] | None:
        if self.refusing:
            return None
        self.unanswered.append(asked := Asked(request, asyncio.get_running_loop().create_future()))
        self.put_nowait(asked)
        return await asked.answer

    def refuse(self) -> None:
        """From now on, and whatever waits."""
        self.refusing = True
        for asked in self.unanswered:
            if not asked.answer.done():
                asked.answer.set_result(None)

    def close(self) -> None:
        self.refuse()
        self.endpoint.inboxes.pop(self.key, None)


class Endpoint:
    """Make it, and use it, on one event loop. It serves for as long as the program runs."""

    def __init__(self) -> None:
        self.inboxes: dict[str, Inbox] = {}
        listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        self.serving = asyncio.ensure_future(self._serve(listener))

    async def _serve(self, listener: socket.socket) -> web.AppRunner:
        app = web.Application(client_max_size=_MOST_BYTES)
        app.add_routes([web.post("/v1/chat/completions", self._complete), web.get("/v1/models", self._models)])
        app.add_routes([web.route("*", "/{path:.*}", self._refuse)])
        await (runner := web.AppRunner(app, access_log=None)).setup()
        await web.SockSite(runner, listener, backlog=4096).start()
        return runner

    def _inbox(self, http: web.Request) -> Inbox:
        if (inbox := self.inboxes.get(http.headers.get("Authorization", "").removeprefix("Bearer "))) is None:
            raise _error(web.HTTPUnauthorized, "invalid_api_key", "This is not the key of an episode that is running.")
        return inbox

    async def _models(self, http: web.Request) -> web.Response:
        self._inbox(http)
        return web.json_response({"object": "list", "data": [dict(id=MODEL, object="model", created=0, owned_by="")]})

    async def _refuse(self, http: web.Request) -> web.Response:
        why = f"rljax does not serve {http.method} {http.path}. Use POST /v1/chat/completions."
        raise _error(web.HTTPBadRequest, "unsupported_endpoint", why)

    async def _complete(self, http: web.Request) -> web.Response:
        inbox = self._inbox(http)
        try:
            body = await http.json()
            request = read_request(body)
            count = _count(body, "n", _MOST_CHOICES) or 1
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise _error(web.HTTPBadRequest, "invalid_request", f"{type(error).__name__}: {error}") from error
        answers = []
        for _ in range(count):
            if not (answer := await inbox.ask(request)):
                why = "The episode has reached its maximum context length or turns (env.max_tokens, env.max_turns)."
                raise _error(web.HTTPBadRequest, "context_length_exceeded", why)
            answers.append(answer)
        return _response(body, answers)


@functools.cache
def endpoint() -> Endpoint:
    return Endpoint()


def read_request(body: dict[str, Any]) -> Request:
    if body.get("functions"):
        raise ValueError("`functions` is not served. Give them as `tools`")
    chat = [
        x | {"content": ""} if x.get("role") == "assistant" and not x.get("content") else x for x in body["messages"]
    ]
    stop = [body["stop"]] if isinstance(body.get("stop"), str) else list(body.get("stop") or ())
    if not all(isinstance(x, str) and x for x in stop):
        raise ValueError("each stop must be text that is not empty")
    for name, neutral in _NOT_APPLIED.items():
        if body.get(name) not in (None, neutral, "none"):
            _warn(name)
    effort = read_template_args({"reasoning_effort": body.get("reasoning_effort")})
    return Request(
        messages=list(map(plain, standard(messages(chat, "messages")))),
        tools=[] if body.get("tool_choice") == "none" else read_tools(body.get("tools")),
        max_tokens=_count(body, "max_completion_tokens") or _count(body, "max_tokens"),
        stop=stop,
        chat_template_kwargs=effort | read_template_args(body.get("chat_template_kwargs")),
        parallel_tool_calls=body.get("parallel_tool_calls") is not False,
    )


def plain(message: dict[str, Any]) -> dict[str, Any]:
    """Without ids and whatever else clients add, and with a call's arguments as a dict."""
    kept = {key: message[key] for key in ("role", "name", "reasoning_content") if key in message}
    calls = [call.entry() for call in calls_of(message)]
    return kept | {"content": message["content"] or ""} | ({"tool_calls": calls} if calls else {})


def as_message(action: Action, request: Request, turn: int) -> tuple[dict[str, Any], bool]:
    """The message for the agent, and whether that has all of the reply.

    As in vLLM, a malformed call is passed on as text, and only a thinking model's reasoning is taken from its content.
    """
    reply = read_text(action, request["tools"])
    stops = [reply.text.find(stop) for stop in request.get("stop", ()) if stop in reply.text]
    if stops:
        reply = read_text(reply.text[: min(stops)], request["tools"])
    made = reply.valid_calls if request["tools"] else []
    calls = made if request.get("parallel_tool_calls", True) else made[:1]
    message: dict[str, Any] = {"role": "assistant", "content": reply.content if calls else reply.answer}
    if not action.thinks:
        message["content"] = (reply.text.removesuffix(reply.answer) + reply.content).strip() if calls else reply.text
    elif reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if calls:
        message["content"] = message["content"] or None
        message["tool_calls"] = [
            dict(id=f"call_{turn}_{i}", type="function", function=dict(name=name, arguments=json.dumps(arguments)))
            for i, (name, arguments) in enumerate(calls)
        ]
    return message, not stops and calls == made


def _response(body: dict[str, Any], answers: list[tuple[dict[str, Any], Action]]) -> web.Response:
    read = answers[0][1].tokens[0]
    written = sum(action.tokens[1] for _, action in answers)
    usage = dict(prompt_tokens=read, completion_tokens=written, total_tokens=read + written)
    common = dict(id="chatcmpl-rljax", created=0, model=body.get("model") or MODEL)
    choices = []
    for i, (message, action) in enumerate(answers):
        reason = "tool_calls" if "tool_calls" in message else "stop" if action.finished else "length"
        if body.get("stream") and "tool_calls" in message:
            message = message | {"tool_calls": [x | {"index": j} for j, x in enumerate(message["tool_calls"])]}
        choices.append({"index": i, "delta" if body.get("stream") else "message": message, "finish_reason": reason})
    if not body.get("stream"):
        return web.json_response(common | dict(object="chat.completion", choices=choices, usage=usage))
    chunks: list[dict[str, Any]] = [{"choices": [choice]} for choice in choices]
    chunks += [{"choices": [], "usage": usage}] * bool((body.get("stream_options") or {}).get("include_usage"))
    events = [json.dumps(common | {"object": "chat.completion.chunk"} | x) for x in chunks] + ["[DONE]"]
    return web.Response(text="".join(f"data: {x}\n\n" for x in events), content_type="text/event-stream")


def _count(body: dict[str, Any], name: str, most: int = 1 << 30) -> int | None:
    if (value := body.get(name)) is not None and not (isinstance(value, int) and 0 < value <= most):
        raise ValueError(f"{name} must be a whole number from 1 to {most}, not {value!r}")
    return value


def _error(kind: Any, code: str, message: str) -> web.HTTPException:
    text = json.dumps({"error": dict(message=message, type="invalid_request_error", code=code, param=None)})
    return kind(text=text, content_type="application/json")


@functools.cache
def _warn(name: str) -> None:
    log.warning(f"The agent asks for {name}, which is not applied. Replies are sampled as `rollout` and `eval` say.")
