"""Every chat template of the trl wheel, over seeded random conversations. docs/chat.md gives the counts."""

import copy
import functools
import json
import os
import random

import pytest
import templates
from templates import TOOLS

import rljax
from rljax.chat import Template
from rljax.chat.contexts import ContextRenderer, written_turns

THINKING = {"enable_thinking": True}
CONVERSATIONS = int(os.environ.get("RLJAX_CONVERSATIONS", "3"))


@functools.cache
def tokenizer_of(name):
    """It remembers what it has rendered. SFT and play ask for the same texts, and Jinja takes most of the time here."""
    tokenizer = copy.copy(templates.tokenizer_of(name))
    apply = tokenizer.apply_chat_template
    texts = {}

    def remembering(chat, chat_template, **settings):
        key = (chat_template, repr(chat), repr(settings))
        if key not in texts:
            texts[key] = apply(chat, chat_template=chat_template, **settings)
        return texts[key]

    tokenizer.apply_chat_template = remembering
    return tokenizer


def shown(text, part):
    return part in text or any(json.dumps(part, ensure_ascii=x)[1:-1] in text for x in (True, False))


def check(template, chat):
    """Writes the chat for SFT, and plays it as an episode in which the model samples what was written."""
    decode = template.vocabulary.decode
    places = [i for i, message in enumerate(chat) if message["role"] == "assistant"]
    turns = list(written_turns(template, templates.as_openai(chat), 0))
    renderer = ContextRenderer(template)
    row = {"prompt": chat[: places[0]]}
    observations = [""]
    replies = []
    for i, after, (context, tokens) in zip(places, [*places[1:], None], turns, strict=True):
        played = renderer.context(row, observations, replies)
        assert played.tokens == context
        assert decode(context) == template.before_reply(chat[:i])
        for message in chat[:i]:
            assert shown(played.text, message["content"]), message
            assert all(played.text.count(x["function"]["name"]) > 1 for x in message.get("tool_calls", ()))
        assert all(tool["function"]["description"] in played.text for tool in template.tools)

        assert [token in template.stop_ids for token in tokens] == [False] * (len(tokens) - 1) + [True]
        reply = played.read(tokens)
        assert reply.message() == chat[i]
        whole = template.forms.marks.begun(played.text) + decode(tokens)
        assert whole.count("<think>") <= whole.count("</think>") <= 1
        replies.append(reply)
        observations.append(chat[i + 1 : after])


@pytest.mark.parametrize("name", templates.NAMES)
def test_conversations_are_written_read_and_played_alike(name):
    rng = random.Random(name)
    tokenizer = tokenizer_of(name)
    plain = Template(tokenizer)
    with_tools = Template(tokenizer, tools=TOOLS)
    thinking = Template(tokenizer, THINKING | {"thinking": True}, tools=TOOLS)
    for _ in range(CONVERSATIONS):
        check(plain, templates.conversation(rng, reasoning=False, calls=False))
        check(with_tools, templates.conversation(rng, reasoning=False, calls=True))
        check(thinking, templates.conversation(rng, reasoning=True, calls=True))


@pytest.mark.parametrize("name", templates.NAMES)
def test_a_reply_is_the_templates_own_wherever_that_follows_its_prompt(name):
    """Against transformers alone. The fallback would pass every other test here."""
    tokenizer = tokenizer_of(name)
    template = Template(tokenizer, THINKING, tools=TOOLS)
    asked = [{"role": "user", "content": "Rain?"}]
    thought = dict.fromkeys(("reasoning_content", "thinking"), "Look it up.")
    called = templates.calling(("get_weather", {"city": "Oslo"}))
    compared = 0
    for message in (called, called | thought, {"role": "assistant", "content": "No."} | thought):
        parts = ["Oslo" if "tool_calls" in message else "No.", message.get("thinking", "")]
        try:
            settings = {"tokenize": False, "tools": TOOLS, "chat_template": template.forms.jinja.source, **THINKING}
            before = tokenizer.apply_chat_template(asked, add_generation_prompt=True, **settings)
            after = tokenizer.apply_chat_template([*asked, message], **settings)
        except Exception:
            continue
        if "get_weather" in before and after.startswith(before) and all(part in after for part in parts):
            ((context, reply),) = written_turns(template, [*asked, message], 0)
            ours = tokenizer.decode(context + reply[:-1])
            assert after.startswith(ours) and len(after) - len(ours) < 40
            compared += 1
    assert compared or not template.forms.syntax or name not in templates.LOADED or name.startswith("gemma4")


@pytest.mark.parametrize("name", templates.NAMES)
def test_reasoning_is_refused_only_where_thinking_is_switched_off(name):
    template = Template(tokenizer_of(name))
    chat = [{"role": "user", "content": "Rain?"}, {"role": "assistant", "content": "No.", "reasoning_content": "Hm."}]
    if template.before_reply(chat[:1]).rstrip().endswith(("</think>", "<channel|>")):
        with pytest.raises(rljax.UsageError, match="enable_thinking=True"):
            check(template, chat)
    else:
        check(template, chat)
