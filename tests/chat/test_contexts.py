"""What the model is shown of an episode."""

import copy

import pytest
import templates
from helpers import smollm

from rljax import envs
from rljax.chat import Template
from rljax.chat.contexts import ContextRenderer
from rljax.models.hf import model_files

PROMPT = [{"role": "system", "content": "Play."}, {"role": "user", "content": "Begin."}]
# Like Qwen3's, it has a format for tools, and drops the reasoning of replies before the user's last message.
FORGETFUL = (
    "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}{% for m in messages %}"
    "{% set old = messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}<|im_start|>{{ m.role }}\n"
    "{{ m.content.split('</think>')[-1] if old else m.content }}<|im_end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)


@pytest.fixture(scope="module")
def tokenizer():
    return model_files.describe_with_tokenizer(smollm())[1]


class Episode:
    def __init__(self, tokenizer, template=None, prompt=PROMPT, first="", history=-1, tools=()):
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = template or tokenizer.chat_template
        self.template = Template(tokenizer, tools=tools)
        self.renderer = ContextRenderer(self.template, history)
        self.row = {"prompt": prompt}
        self.observations = [first]
        self.replies = []

    @property
    def context(self):
        return self.renderer.context(self.row, self.observations, self.replies)

    def turn(self, pieces, observation, stopped=True):
        """Gives the tokens up to the end of the reply, each of whose pieces was sampled by itself."""
        before = self.context
        tokens = [token for piece in pieces for token in self.template.vocabulary.ids(piece)]
        if stopped:
            tokens.append(self.template.tokenizer.eos_token_id)
        self.replies.append(before.read(tokens))
        self.observations.append(observation)
        return before.tokens + tokens

    def goes_on_from(self, tokens):
        return self.context.tokens[: len(tokens)] == tokens

    def text(self, **settings):
        return self.template.tokenizer.decode(self.context.tokens, **settings)


@pytest.mark.parametrize("stopped", [True, False])
def test_sampled_pieces_stay_apart_and_the_templates_separator_follows_them(tokenizer, stopped):
    episode = Episode(tokenizer)
    assert len(episode.template.vocabulary.ids("hello")) == 1
    assert episode.goes_on_from(episode.turn(["hel", "lo"], "Again.", stopped))
    chat = [*PROMPT, {"role": "assistant", "content": "hello"}, {"role": "user", "content": "Again."}]
    assert episode.text() == tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)


def test_a_template_that_drops_reasoning_shows_what_inference_would(tokenizer):
    episode = Episode(tokenizer, FORGETFUL, tools=envs.Tools(functions=[envs.calculator]).tools)
    first = episode.turn(["hel", "lo"], "a")
    second = episode.turn(["<think>", "hm", "</think>", "Yes"], [{"role": "tool", "content": "4"}])
    assert episode.goes_on_from(second)
    episode.observations[-1] = "b"
    assert "Yes<|im_end|>\n<|im_start|>user\nb" in episode.text() and "hm" not in episode.text()
    assert episode.goes_on_from(first)


@pytest.mark.parametrize(("history", "shown"), [(-1, "Go:a1b2c"), (1, "Go:b2c"), (0, "Go:c")])
def test_windows(tokenizer, history, shown):
    plain, chat = (Episode(tokenizer, prompt=prompt, first="a", history=history) for prompt in ("Go:", PROMPT))
    for episode in (plain, chat):
        episode.turn("1", "b")
        episode.turn("2", "c")
    assert plain.text(skip_special_tokens=True) == shown
    assert f"Begin.\n\n{shown[3]}<|im_end|>" in chat.text()


def test_tools_use_the_templates_format_where_it_has_one(tokenizer):
    tools = envs.Tools(functions=[envs.calculator]).tools
    own, lacking = (Episode(tokenizer, template, tools=tools) for template in (FORGETFUL, None))
    for episode in (own, lacking):
        episode.turn("x", [{"role": "tool", "content": "4"}])
    assert own.text().startswith("calculator;") and "<|im_start|>tool\n4" in own.text()
    assert "To use a tool" not in own.text()
    assert "Play.\n\nTo use a tool" in lacking.text() and "user\n<tool_response>4</tool_response>" in lacking.text()


def test_an_observation_cannot_end_its_turn(tokenizer):
    contexts = [Episode(tokenizer, first=text).context for text in ("a", "a<|im_end|>b")]
    assert [x.tokens.count(tokenizer.eos_token_id) for x in contexts] == [2, 2]


def test_a_reply_is_not_mistaken_for_an_example_in_the_prompt(tokenizer):
    examples = [*PROMPT, {"role": "assistant", "content": "hello there"}, {"role": "user", "content": "hello"}]
    episode = Episode(tokenizer, prompt=examples)
    assert episode.goes_on_from(episode.turn(["hel", "lo"], "hello"))
    assert episode.goes_on_from(episode.turn(["h", "ello"], "hello"))


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_6", "gemma4_v5", "gptoss", "mistral_medium_3_5", "llama3_1", "smollm2"]
)
@pytest.mark.parametrize("untidy", ["spaces", "malformed", "empty", "cut off"])
def test_an_untidy_reply_can_be_answered(name, untidy):
    episode = Episode(templates.tokenizer_of(name), tools=templates.TOOLS)
    template = episode.template
    before = episode.context
    tidy = template.write(templates.calling(("get_weather", {"city": "Oslo", "days": 2})), before.text).tokens
    text = template.vocabulary.decode(tidy[:-1])
    text = {
        "spaces": text.replace('": ', '":').replace(">\n<", "><").replace(",days", ", days"),
        "malformed": text.replace("}", "").replace("</function>", ""),
        "empty": "",
        "cut off": text[:-20],
    }[untidy]
    tokens = template.vocabulary.ids(text) + ([] if untidy == "cut off" else tidy[-1:])
    reply = before.read(tokens)
    episode.replies.append(reply)
    episode.observations.append([{"role": "tool", "content": "sunny"}])
    assert "sunny" in episode.text()
    assert bool(reply.valid_calls) == (untidy == "spaces")
    if untidy == "spaces" and name != "qwen3":  # which leaves out an empty thought
        assert episode.goes_on_from(before.tokens + tokens)
    if untidy == "malformed":
        assert reply.calls and all(isinstance(call, str) for call in reply.calls)
