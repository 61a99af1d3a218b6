"""Judges, against a chat server on the loopback interface."""

import base64
import collections
import http.server
import json
import logging
import math
import os
import re
import signal
import socket
import sys
import threading
import time
import types

import httpx2
import numpy as np
import PIL.Image
import pytest
from helpers import fixed_rollouts, lines, run_forked, smoke

import rljax
from rljax import UsageError, images, rewards
from rljax.collection.reader import Loaded, Reader
from rljax.recipes.preference import _brpo
from rljax.recipes.reward_models import _cooper
from rljax.rewards import Unavailable, endpoint, sight
from rljax.rewards.scorer import Scorer, TrainerState

QUICKLY = {"retry-after-ms": "1"}  # the client's own retries then do not sleep


def refusal(status, message="No.", headers=QUICKLY, **fields):
    return status, {"error": {"message": message, **fields}}, headers


@pytest.fixture
def server(monkeypatch):
    """`answer(text)` gives a reply's text, a whole choice, an HTTP status, or a status with a body and headers."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    seen = types.SimpleNamespace(answer=None, headers=[], requests=[], open=[], most=0)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.headers.append(self.headers)
            seen.requests.append(request)
            seen.open.append(self)
            seen.most = max(seen.most, len(seen.open))
            answer = seen.answer(request["messages"][0]["content"])
            seen.open.remove(self)
            if isinstance(answer, str):
                answer = {"message": {"content": answer}}
            if isinstance(answer, dict):
                answer = (200, {"choices": [answer]}, {})
            status, body, headers = refusal(answer) if isinstance(answer, int) else answer
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 64

        def handle_error(self, *_):  # a client that timed out has gone
            pass

    with Server(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        seen.url = f"http://127.0.0.1:{listener.server_port}/v1"
        yield seen
        listener.shutdown()


@pytest.fixture
def intercepted(monkeypatch):
    """The requests that would have been sent. None reaches a socket."""
    requests = []

    def handle(_, request):
        requests.append(request)
        return httpx2.Response(200, json={"choices": [{"message": {"content": "A"}}]})

    monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", handle)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("A request was not intercepted."))
    return requests


def chats(texts):
    return [[{"role": "user", "content": x}] for x in texts]


def ask(server, texts, first="A", second="B", **settings):
    return rewards.judge(url=server.url, **settings).choose(chats(texts), first, second)


def principled(judge, texts):
    return rewards.principle_judge(["q"] * len(texts), texts, {"judge": judge}, principle="It is kind.")


def test_only_a_verdict_counts_as_one(server):
    server.answer = lambda text: text
    verdicts = ["A", "**B**.", "Thinking of a B.\nAnswer: A", "Response B"]
    others = ["Response A is shorter, but", "A fair test needs more.", "A or B", ""]
    np.testing.assert_equal(ask(server, verdicts + others), [10, -10, 10, -10] + [np.nan] * 4)
    np.testing.assert_equal(ask(server, ["yes", "I have no way to tell."], "Yes", "No"), [10, np.nan])
    listed = [{"token": token, "logprob": math.log(p)} for token, p in (("A", 0.5), (" A", 0.1), ("B", 0.3))]
    server.answer = lambda _: {
        "message": {"content": "A"},
        "logprobs": {"content": [listed[0] | {"top_logprobs": listed}]},
    }
    assert ask(server, ["x"]) == pytest.approx(math.log(2))


def test_retries_time_outs_and_bounded_concurrency(server):
    statuses = [429, 503]
    server.answer = lambda _: statuses.pop() if statuses else "A"
    assert ask(server, ["x"]) == 10 and len(server.requests) == 3
    server.answer = lambda _: time.sleep(0.1) or "A"
    assert (ask(server, "abcdefgh", concurrency=3) == 10).all() and 1 < server.most <= 3
    server.answer = lambda text: time.sleep(3) if "slow" in text else "No"
    slow, fine = principled(rewards.judge(url=server.url, timeout=1, retries=0), ["slow", "fine"])
    assert isinstance(slow, Unavailable) and "timeout" in str(slow) and fine == -10


@pytest.mark.parametrize(
    ("url", "trusted"),
    [
        ("https://api.openai.com/v1", True),
        ("https://eu.api.openai.com/v1/", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com:8443/v1", False),
        ("https://api.openai.com.example.invalid/v1", False),
        ("https://example.invalid/api.openai.com/v1", False),
        ("http://localhost:8000/v1", False),
    ],
)
def test_what_is_meant_for_openai_goes_only_there(url, trusted, intercepted, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", f"secret-{name}")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Gateway-Key: secret-gateway\nAuthorization: Bearer secret-gateway")
    monkeypatch.setenv("OPENAI_BASE_URL", "https://gateway.invalid/v1")
    assert rewards.judge(url=url).choose(chats("x"), "A", "B") == 10
    [request] = intercepted
    assert request.url == url.rstrip("/") + "/chat/completions"
    sent = {value for value in request.headers.values() if "secret" in value}
    assert sent == ({"Bearer secret-API_KEY", "secret-ORG_ID", "secret-PROJECT_ID"} if trusted else set())
    assert ("Authorization" in request.headers) == trusted


def test_another_judge_names_its_own_variable(server, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with pytest.raises(UsageError, match="OPENAI_API_KEY is not set"):
        rewards.judge(url="https://api.openai.com/v1")
    with pytest.raises(UsageError, match="JUDGE_KEY is not set"):
        rewards.judge(url=server.url, key_variable="JUDGE_KEY")
    with pytest.raises(UsageError, match="is not set") as mistake:
        rewards.judge(url=server.url, key_variable="sk-secret")
    assert "secret" not in str(mistake.value)

    server.answer = lambda _: refusal(401, f"Unknown key: {server.headers[-1]['Authorization']}")
    assert "key_variable" in str(principled(rewards.judge(url=server.url), ["a"])[0])
    monkeypatch.setenv("JUDGE_KEY", "secret\n")
    judge = rewards.judge(url=server.url, key_variable="JUDGE_KEY")
    [failure] = principled(judge, ["a"])
    assert server.headers[-1]["Authorization"] == "Bearer secret"
    assert "Unknown key" in str(failure) and "secret" not in f"{failure} {judge!r}"


def test_a_password_in_the_url_is_sent_and_never_shown(server, caplog, messages):
    caplog.set_level(logging.DEBUG)
    token = base64.b64encode(b"me:hunter/2").decode()
    server.answer = lambda _: refusal(401, f"Neither hunter/2 nor {token} will do.")
    judge = rewards.judge(url=server.url.replace("://", "://me:hunter%2F2@"))
    [failure] = principled(judge, ["a"])
    assert server.headers[0]["Authorization"] == f"Basic {token}"
    shown = f"{failure!r} {judge!r} {caplog.text} {messages}"
    assert "will do" in shown and "hunter" not in shown and token not in shown


@pytest.mark.parametrize(
    "url", ["me:hunter@localhost/v1", "http://me:hunter/2@localhost", "http://me:1/hunter@localhost", "http://a?hunter"]
)
def test_a_malformed_url_is_refused_without_being_quoted(url):
    with pytest.raises(UsageError, match="must be like") as error:
        rewards.judge(url=url)
    assert "hunter" not in str(error.value) and error.value.__cause__ is None


def test_a_redirect_is_not_followed(server):
    server.answer = lambda _: refusal(307, headers={"Location": f"{server.url}/moved"})
    [failure] = principled(rewards.judge(url=server.url), ["a"])
    assert isinstance(failure, Unavailable) and "/moved" in str(failure) and len(server.requests) == 1


@pytest.mark.parametrize("status", [200, 400, 401, 403, 404, 413, 429, 500, 503])
def test_a_failure_has_the_servers_reason_and_blames_the_reply_only_if_it_may_be_the_cause(server, status):
    server.answer = lambda text: refusal(status, "Here is why.") if "broken" in text else "No"
    judge = rewards.judge(url=server.url, retries=0)
    fine, failure = principled(judge, ["a", "broken"])
    assert fine == -10 and "Here is why." in str(failure)
    assert type(failure) is (ValueError if status in (400, 413) else Unavailable)
    if isinstance(failure, Unavailable):  # a user's own reward must not take it for an unreadable verdict
        with pytest.raises(Unavailable):
            judge.choose(chats(["broken"]), "Yes", "No")


def test_a_rate_limit_is_waited_out_but_not_for_ever(server, monkeypatch):
    opens = []

    def limited(_):
        opens.append(time.monotonic() + 1.5)
        return "A" if time.monotonic() > opens[0] else refusal(429, headers=QUICKLY | {"Retry-After": "1.5"})

    server.answer = limited
    assert ask(server, ["x"], retries=1) == 10 and len(server.requests) == 3
    monkeypatch.setattr(endpoint, "_RATE_LIMIT_SECONDS", 5)
    for hopeless in (refusal(429, code="insufficient_quota"), refusal(429, headers={"Retry-After": "86400"})):
        server.requests.clear()
        server.answer = lambda _, answer=hopeless: answer
        with pytest.raises(Unavailable, match="429"):
            ask(server, ["x"], retries=1)
        assert len(server.requests) <= 2


def test_a_model_that_refuses_parameters_needs_no_setting(server):
    def reasoning_model(text):
        request = server.requests[-1]
        if "max_tokens" in request:
            return refusal(400, "Use 'max_completion_tokens', as 'max_tokens' is not supported.")
        for name in {"temperature", "seed"} & set(request):
            return refusal(400, "Unsupported value.", param=name)
        if {"logprobs", "top_logprobs"} & set(request):
            return refusal(403, "This model gives no logprobs.")
        enough = request["max_completion_tokens"] > 1000
        return "A" if enough else {"message": {"content": ""}, "finish_reason": "length"}

    server.answer = reasoning_model
    judge = rewards.judge(url=server.url, concurrency=1)
    assert judge.choose(chats("xyz"), "A", "B").tolist() == [10] * 3
    assert len(server.requests) == 3 + 3  # each refusal is met once
    assert judge.replies(chats("x"), 16, seed=0) == ["A"]


@pytest.mark.parametrize("reason", ["max_tokens exceeds the context length.", "Refused: set temperature, logprobs."])
def test_one_refused_text_does_not_change_how_others_are_asked(server, reason):
    server.answer = lambda text: refusal(400, reason) if text == "bad" else "A"
    judge = rewards.judge(url=server.url)
    assert np.isnan(judge.choose(chats(["bad"]), "A", "B"))
    judge.choose(chats(["good"]), "A", "B")
    assert server.requests[-1].keys() == server.requests[0].keys() >= {"max_tokens", "temperature", "logprobs"}


def test_a_dead_judge_is_given_up_on_but_not_one_that_fails_on_one_prompt(server):
    server.answer = lambda _: 503
    judge = rewards.judge(url=server.url, retries=1, concurrency=4)
    assert all(isinstance(x, Unavailable) and "503" in str(x) for x in principled(judge, ["a"] * 200))
    assert len(server.requests) < 40
    server.answer = lambda text: 500 if "odd" in text else "Yes"
    judge = rewards.judge(url=server.url, retries=0, concurrency=1)
    assert principled(judge, ["odd"] * 4 + ["a"] * 28)[4:] == [10] * 28
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        judge = rewards.judge(url=f"http://127.0.0.1:{closed.getsockname()[1]}/v1", retries=0)
        assert all(isinstance(x, Unavailable) and "cannot be reached" in str(x) for x in principled(judge, ["a"] * 9))


def test_an_interrupt_ends_the_process_without_waiting_for_the_judge(server):
    first = threading.Lock()
    release = threading.Event()

    def interrupt_and_hang(pid):
        if first.acquire(blocking=False):
            os.kill(int(pid), signal.SIGINT)
        release.wait(300)

    server.answer = interrupt_and_hang
    program = f"""
import os, signal
from rljax import rewards
signal.signal(signal.SIGINT, signal.default_int_handler)
judge = rewards.judge(url={server.url!r}, timeout=300)
try:
    judge.choose([[{{"role": "user", "content": str(os.getpid())}}]] * 100, "A", "B")
except KeyboardInterrupt:
    print("interrupted")
"""
    try:
        assert run_forked([sys.executable, "-c", program], timeout=120).stdout == "interrupted\n"
    finally:
        release.set()
    assert len(server.requests) <= 8


def shown(text):
    return [re.search(rf"<{x}>\n(.*)\n</{x}>", text, re.DOTALL)[1] for x in "AB"]


def longer_or_first(text):
    first, second = shown(text)
    return "AB"[len(second) > len(first)]


def test_both_orders_cancel_a_liking_for_the_first(server):
    server.answer, models = longer_or_first, {"judge": rewards.judge(url=server.url)}
    assert rewards.pairwise_judge(["q"] * 3, ["a", "b", "long"], models, 3) == pytest.approx([0.25, 0.25, 1], abs=1e-3)
    found = rewards.pairwise_judge(["q"] * 2, ["a", "b"], models, 1, against="gold", gold=["long", None])
    assert found == [pytest.approx(0, abs=1e-3), None]


def test_a_reply_gains_nothing_by_making_its_comparisons_unreadable(server):
    models = {"judge": rewards.judge(url=server.url, retries=0)}

    def scores(texts, fails, failure="I cannot say."):
        server.answer = lambda text: failure if fails(set(shown(text))) else longer_or_first(text)
        return rewards.pairwise_judge(["q"] * len(texts), texts, models, len(texts))

    # Its rivals score as if it had lost to them all.
    texts = ["x", "aa", "bbb", "cccc"]
    culprit, *rivals = scores(texts, lambda pair: "x" in pair)
    assert isinstance(culprit, ValueError) and rivals == pytest.approx([1 / 3, 2 / 3, 1], abs=1e-3)
    culprit, rival = scores(["x", "aa"], lambda pair: "x" in pair, failure=400)
    assert isinstance(culprit, ValueError) and rival == 1
    # It spoils only a comparison that it would lose.
    assert scores(texts, lambda pair: pair == {"bbb", "cccc"})[2] == pytest.approx(2 / 3, abs=1e-3)
    # An outage is nobody's fault.
    absent, *rivals = scores(texts, lambda pair: "x" in pair, failure=503)
    assert isinstance(absent, Unavailable) and rivals == pytest.approx([0, 0.5, 1], abs=1e-3)


def test_a_text_too_long_for_a_local_judge_fails():
    def choose(chats, first, second):
        return np.array([np.nan if "endless" in chat[0]["content"] else 1.5 for chat in chats])

    judge = types.SimpleNamespace(choose=choose)
    fine, failure = principled(judge, ["a", "endless"])
    assert fine == 1.5 and isinstance(failure, ValueError)
    fine, failure = rewards.pairwise_judge(["q"] * 2, ["a", "endless"], {"judge": judge}, 1, against="b", b=["b"] * 2)
    assert fine == pytest.approx(0.5) and isinstance(failure, ValueError)


class Sampled:
    """Stands for a `Rollout` that has sampled these groups. The right answer ends with 7."""

    sampler = types.SimpleNamespace(max_new_tokens=8)

    def __init__(self, groups):
        self.groups = groups
        self.counts = collections.Counter()
        self.tasks = [types.SimpleNamespace(row={"prompt": "q"})] * len(groups)

    def __call__(self, tasks):
        return self.scored(self.groups)

    def texts(self, batch):
        return self.groups

    def written(self, tasks, texts, scored=False):
        return self.scored([[text] for text in texts])

    def scored(self, groups):
        right = [[text.endswith("7") for text in group] for group in groups]
        batch = fixed_rollouts([1] * len(groups), np.ones_like(right, int), right)
        return batch.adding(grade_status=np.zeros_like(right, np.int8))


def test_brpo_scores_an_unreadable_reply_lowest_and_leaves_out_an_unjudged_one(server):
    rollout = Sampled([["peer", "longer", "unreadable", "unjudged"]])
    first_is_peer = types.SimpleNamespace(random=lambda shape: np.eye(*shape))
    judge = rewards.judge(url=server.url, retries=0)
    server.answer = lambda text: 400 if "unreadable" in text else 503 if "unjudged" in text else longer_or_first(text)
    batch = _brpo.against_a_peer(rollout, rollout.tasks, judge, first_is_peer)
    assert batch.valid.tolist() == [[True, True, True, False]] and batch.extras["verdicts"][0, 1:3].tolist() == [1, -1]
    assert rollout.counts == {"reward/errors": 1, "reward/unavailable": 1}
    spoiler = Sampled([["unreadable", "rival"], ["longer", "peer"]])
    verdicts = _brpo.against_a_peer(spoiler, spoiler.tasks, judge, first_is_peer).extras["verdicts"]
    assert verdicts[0].tolist() == [-1, 1]
    server.answer = lambda _: refusal(503, "Down for repairs.")
    with pytest.raises(UsageError, match="Down for repairs"):
        _brpo.against_a_peer(rollout, rollout.tasks, judge, first_is_peer)


def test_cooper_makes_a_pair_of_every_reply_unless_its_assistant_is_unavailable(server):
    rollout = Sampled([["plain 7"], ["refused 7"], ["unanswered 7"]])
    assistant = rewards.judge(url=server.url, retries=0)
    server.answer = lambda text: 400 if "refused" in text else 503 if "unanswered" in text else "8"
    batch = _cooper.with_spoilt_copy(rollout, rollout.tasks, assistant, np.random.default_rng(0))
    assert batch.extras["beats"][:, 0, 1].tolist() == [True, True, False]
    server.answer = lambda _: refusal(503, "Down for repairs.")
    with pytest.raises(UsageError, match="Down for repairs"):
        _cooper.with_spoilt_copy(rollout, rollout.tasks, assistant, np.random.default_rng(0))


def test_brpo_trains_on_an_endpoint_whose_key_is_not_recorded(server, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "secret")
    server.answer, config = lambda text: "AB"[max(shown(text)) != shown(text)[0]], smoke({"steps": 2})
    config.recipe = rljax.recipes.METHODS["brpo"].recipe()
    config.recipe.models.judge.url = server.url
    config.recipe.models.judge.key_variable = "JUDGE_KEY"
    rljax.train(config, tmp_path)
    assert len(server.requests) == 2 * 4 * 3 * 2 and lines(tmp_path)[1]["grad_norm"] > 0
    assert "secret" not in (tmp_path / "config.json").read_text()


def test_an_ensemble():
    models = {
        name: types.SimpleNamespace(scores=lambda *_, x=x: np.array(x)) for name, x in (("a", [1.0]), ("b", [5.0]))
    }
    settings = [{}, {"worst": True}, {"caution": 0.25}]
    assert [rewards.reward_model([""], [""], models, names=("a", "b"), **x)[0] for x in settings] == [3, 1, 3 - 4 / 4]


def test_embedding_similarity():
    vectors = {"x": [2, 0], "y": [0, 3], "xy": [1, 1], "": [1, 0]}
    arguments = dict(completions=["xy", "", "x", "x"], solution=["x", "x", "x", None])
    arguments["embed"] = lambda texts: [vectors[text] for text in texts]
    assert rewards.embedding_similarity(**arguments) == [pytest.approx(0.5**0.5), 0, 1, None]
    assert rewards.embedding_similarity(**arguments, background=("y",))[::2] == [pytest.approx(0), 1]


NOISE = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)


def judged(judge, prompts):
    scorer = Scorer({"good": rewards.weighted(rewards.principle_judge, principle="It is true.")}, set())
    scorer.models["judge"] = judge
    return scorer({"prompts": prompts, "completions": ["A cat."] * len(prompts)}, TrainerState(0, 1, 0))


def test_an_endpoint_is_sent_the_images(server):
    server.answer = lambda content: "Yes"
    judged(rewards.judge(url=server.url), [f"{images.as_text(NOISE)}What?"])
    (request,) = server.requests
    before, image, after = request["messages"][0]["content"]
    assert before["text"].endswith("<conversation>\n") and after["text"].startswith("What?")
    np.testing.assert_array_equal(images.written_image(image).open(), NOISE)


def test_an_endpoint_that_takes_no_image_stops_the_run_but_one_that_refuses_a_text_does_not(server):
    prompts = ["What?", f"{images.as_text(NOISE)}What?"]
    server.answer = lambda content: "Yes" if isinstance(content, str) else refusal(400, "Not multimodal.")
    with pytest.raises(UsageError, match=r"'good'.*takes none.*Not multimodal"):
        judged(rewards.judge(url=server.url), prompts)
    server.answer = lambda content: 400 if isinstance(content, list) and "cat" in content[-1]["text"] else "Yes"
    assert list(judged(rewards.judge(url=server.url), prompts).failures["good"]) == [1]


def test_a_local_judge_sees_or_is_refused():
    prompts = [f"{images.as_text(image)}What?" for image in (NOISE, 255 - NOISE, NOISE)]
    first, other, again = judged(Reader(*rljax.models.from_scratch(image_size=32)), prompts).values["good"]
    assert first == pytest.approx(again, abs=1e-5) and abs(first - other) > 1e-3
    blind = rljax.models.from_scratch()
    with pytest.raises(UsageError, match="cannot see"):
        judged(Reader(*blind), prompts)

    def source(split):
        return [{"prompt": prompts[split == "test"], "principle": "It is true."}]

    config = rljax.text_config("grpo,smoke", source=source, rewards={"good": rewards.principle_judge})
    learner = config.recipe.learner(rljax.config.override(config, {"model.image_size": 32}))
    with pytest.raises(UsageError, match=r"needs\.judge, which cannot see"):
        learner.lend("judge", lambda mesh: Loaded(*blind))


@pytest.mark.parametrize(
    ("reward", "form"),
    [
        (rewards.written_judge, rewards.score_form),
        (rewards.span_judge, rewards.span_form),
        (rewards.step_judge, rewards.step_form),
    ],
)
def test_a_judge_need_not_see_images_if_its_form_leaves_the_prompt_out(reward, form):
    rows = [{"prompt": f"{images.as_text(NOISE)}What?"}]

    def check(template):
        node = rewards.weighted(reward, form=rljax.bind(form, template=template))
        sight.check_blind_model("judge", Scorer({"good": node}, set()), rows)

    check("{responses} {format}")
    with pytest.raises(UsageError, match="cannot see"):
        check("{prompt} {responses} {format}")


def test_a_judge_that_writes_votes_with_seeds_and_sees_a_denoisers_picture(server):
    judge = rewards.judge(url=server.url, retries=0)
    cut_off = {"message": {"content": "It says:\nScore: 10"}, "finish_reason": "length"}
    answers = {"good": "<think>Score: 1</think>Fine.\nScore: 10", "long": cut_off, "down": 503}
    server.answer = lambda question: answers[re.search("<response>\n(.*)", question)[1]]
    good, long, down = rewards.written_judge(["q"] * 3, list(answers), {"judge": judge}, votes=2, max_new_tokens=99)
    assert good == 1 and type(long) is ValueError and isinstance(down, Unavailable)
    assert len({request["seed"] for request in server.requests}) == 6
    assert {(request["temperature"], request["max_tokens"]) for request in server.requests} == {(1, 99)}

    server.answer = lambda parts: "Score: 10" if parts[1]["type"] == "image_url" else "Score: 1"
    config = rljax.recipes.denoiser_config(
        "smoke",
        rewards=rewards.written_judge,
        needs={"judge": rewards.judge},
        source=lambda split: [{"prompt": "red"}],
        settings={"model.shape": (4, 4, 3)},
    )
    learner = config.recipe.learner(config)
    assert learner.uses("judge")
    learner.lend("judge", judge)
    columns = {"prompts": ["red"], "completions": [PIL.Image.new("RGB", (4, 4), "red")]}
    assert learner.source.scorer(columns, TrainerState(0, 1, 0)).values["written_judge"] == 1
