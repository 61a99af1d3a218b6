"""Conversations as people save them, through `rljax data --tokens`."""

import json

import pyarrow
import pyarrow.parquet
import pytest
import templates
from templates import calling, tool

import rljax
from rljax.chat import Template
from rljax.cli import main
from rljax.data import tasks
from rljax.data.examples import Writer, as_group

ASK = {"role": "user", "content": "Light the hall."}
LAMP = tool("lamp", room="string")
FAN = tool("fan", speed="integer")
CALL = calling(("lamp", {"room": "hall"}))
TAGGED = '<tool_call>{"name": "lamp", "arguments": {"room": "hall"}}</tool_call>'


def said(content, **more):
    return {"role": "assistant", "content": content} | more


@pytest.fixture
def shown(tmp_path):
    """The context and the trained text of each response of some rows, under a real template."""

    def show(name, rows, kind="chats", file="rows.jsonl", **args):
        if file.endswith("parquet"):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / file)
        else:
            (tmp_path / file).write_text("".join(json.dumps(row) + "\n" for row in rows))
        template = Template(templates.tokenizer_of(name), args)
        decode = template.vocabulary.decode
        rows = rljax.data.read(tmp_path / file, kind)
        if kind == "prompts":
            return list(map(decode, tasks.encode_prompts(template, rows)))
        examples = [example for row in rows for example in Writer(template)(as_group(row))]
        each = [(x, ids, mask) for x in examples for ids, mask in zip(x.responses, x.masks, strict=True)]
        return [(decode([*x.tokens, *ids[~mask]]), decode(ids[mask])) for x, ids, mask in each]

    return show


@pytest.mark.parametrize(
    ("name", "trained"),
    [
        ("smollm2", f"{TAGGED}<|im_end|>"),
        ("gemma3", f"{TAGGED}<end_of_turn>"),
        ("deepseek_r1_distill", f"\n</think>\n\n{TAGGED}<\uff5cend▁of▁sentence\uff5c>"),
        ("qwen2_5", '<tool_call>\n{"name": "lamp", "arguments": {"room": "hall"}}\n</tool_call><|im_end|>'),
        ("llama3_1", '{"name": "lamp", "parameters": {"room": "hall"}}<|eot_id|>'),
        ("gemma4", '<|tool_call>call:lamp{room:<|"|>hall<|"|>}<tool_call|><|tool_response>'),
        ("gptoss", ' to=functions.lamp<|channel|>commentary json<|message|>{"room": "hall"}<|call|>'),
    ],
)
def test_a_call_is_trained_on_in_sft_and_dpo(shown, name, trained):
    ((context, found),) = shown(name, [{"messages": templates.as_openai([ASK, CALL]), "tools": [LAMP]}])
    assert found == trained and "Does lamp." in context
    pair = {"prompt": [ASK], "chosen": [CALL], "rejected": [said("No.")], "tools": [LAMP]}
    chosen, rejected = shown(name, [pair], "pairs")
    assert chosen == (context, trained) and rejected[0] == context
    assert shown(name, [{"messages": [ASK, CALL], "tools": [LAMP]}], "prompts") == [context]


def test_every_form_of_a_row_gives_the_same_tokens(shown):
    result = {"role": "tool", "content": "lit"}
    clean = {"messages": [ASK, CALL, result, said("Done.")], "tools": [LAMP]}
    function = CALL["tool_calls"][0]["function"]
    turns = [
        ("human", ASK["content"]),
        ("function_call", json.dumps(function)),
        ("observation", "lit"),
        ("gpt", "Done."),
    ]
    old_call = {"role": "assistant", "function_call": function | {"arguments": '{"room": "hall"}'}}
    old_result = {"role": "function", "name": "lamp", "content": "lit"}
    hermes_result = {"from": "tool", "value": "<tool_response>\nlit\n</tool_response>\n"}
    used = {"type": "tool_use", "id": "a", "name": "lamp", "input": {"room": "hall"}}
    returned = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "lit"}]}
    olmo_call = said(None, function_calls="lamp(room='hall')")
    olmo_result = {"role": "environment", "content": "lit"}
    forms = [
        clean | {"tools": json.dumps([LAMP])},
        clean | {"tools": repr([LAMP])},
        clean | {"tools": [json.dumps(LAMP["function"])]},
        clean | {"tools": [{"type": "function"} | LAMP["function"]]},
        clean | {"messages": json.dumps(templates.as_openai(clean["messages"]))},
        clean | {"messages": [ASK, said(TAGGED, tool_calls=[function]), result, said("Done.")]},
        {"conversations": [{"from": who, "value": text} for who, text in turns], "tools": json.dumps([LAMP])},
        {"messages": [ASK, old_call, old_result, said("Done.")], "functions": [LAMP["function"]]},
        {"messages": [ASK, old_call, old_result, said("Done.", tool_calls="null")], "functions": json.dumps([LAMP])},
        clean | {"messages": [ASK, said(TAGGED), hermes_result, said("Done.")]},
        clean | {"messages": [ASK, said([used]), {"role": "user", "content": [returned]}, said("Done.")]},
        {"messages": [ASK | {"functions": json.dumps([LAMP])}, olmo_call, olmo_result, said("Done.")]},
    ]
    for name in ("qwen2_5", "gemma4"):
        assert shown(name, forms) == shown(name, [clean]) * len(forms)
    plain = {"messages": [ASK, said("No.")]}
    assert shown("qwen2_5", [plain | {"tools": x} for x in ("[]", "", None)]) == shown("qwen2_5", [plain]) * 3


@pytest.mark.parametrize("kind", ["chats", "prompts"])
def test_a_table_adds_no_fields_to_schemas_or_calls(shown, kind):
    rows = [
        {"messages": [ASK, CALL, {"role": "tool", "content": "ok"}, said("Done.")], "tools": [LAMP]},
        {
            "messages": [ASK, calling(("fan", {"speed": 2})), {"role": "tool", "content": "ok"}, said("On.")],
            "tools": [FAN],
        },
    ]
    assert shown("qwen2_5", rows, kind, "rows.parquet") == shown("qwen2_5", rows, kind)


def test_a_null_that_was_meant_stays(shown):
    ((_, trained),) = shown("qwen2_5", [{"messages": [ASK, calling(("lamp", {"room": None}))]}])
    assert '{"room": null}' in trained


def test_results_follow_the_order_of_their_calls(shown):
    chat = [ASK, calling(("lamp", {"room": "a"}), ("fan", {"speed": 1}))]
    chat = templates.as_openai([*chat, *({"role": "tool", "content": x} for x in ("lit", "spun")), said("Done.")])
    swapped = [*chat[:2], chat[3], chat[2], chat[4]]
    named = [{"role": "tool", "name": name, "content": x} for name, x in (("fan", "spun"), ("lamp", "lit"))]
    rows = [{"messages": swapped}, {"messages": [*chat[:2], *named, chat[4]]}]
    assert shown("qwen2_5", rows) == shown("qwen2_5", [{"messages": chat}]) * 2


@pytest.mark.parametrize("name", ["qwen2_5", "gemma4"])
def test_tools_that_the_system_message_lists_are_not_listed_again_and_keep_its_form_of_calls(shown, name):
    system = {"role": "system", "content": f"<tools>{json.dumps(LAMP)}</tools>"}
    row = {"messages": [system, ASK, said(TAGGED)], "tools": [LAMP]}
    ((context, trained),) = shown(name, [row])
    assert context.count("Does lamp.") == 1 and trained.startswith(TAGGED)
    assert shown(name, [row], "prompts") == [context]


def test_parameters_without_a_schema_around_them_are_shown(shown):
    flat = {"name": "lamp", "description": "A", "parameters": {"storey": {"type": "int", "description": "B"}}}
    assert "storey" in shown("gemma4", [{"prompt": [ASK], "tools": [flat]}], "prompts")[0]


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill", "gemma"])
def test_a_developer_message_is_a_system_message(shown, name):
    rows = [
        {"messages": [{"role": role, "content": "Be brief."}, ASK, said("Yes.")]} for role in ("developer", "system")
    ]
    developer, system = shown(name, rows)
    assert developer == system and "Be brief." in developer[0]


def test_a_rows_template_arguments_come_before_the_runs(shown):
    given = [None, {"enable_thinking": False}, '{"enable_thinking": false}', {"enable_thinking": None}]
    rows = [{"prompt": [ASK], "chat_template_kwargs": x} for x in given]
    closed = [x.endswith("</think>\n\n") for x in shown("qwen3", rows, "prompts", enable_thinking=True)]
    assert closed == [False, True, True, False]
    ((context, trained),) = shown("qwen3", [rows[1] | {"completion": [said("Yes.")]}])
    assert context.endswith("</think>\n\n") and trained == "Yes.<|im_end|>"


@pytest.mark.parametrize(
    "reply",
    [
        said("Yes.", reasoning_content="Hm."),
        said("Yes.", thinking="Hm."),
        said("<think>\nHm.\n</think>\n\nYes."),
        said("Hm.\n</think>\n\nYes."),
        said("<think>\n\n</think>\n\nYes.", reasoning_content="Hm."),
        said([{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes."}]),
    ],
)
def test_reasoning_is_what_the_model_would_write_after_its_templates_tag(shown, reply):
    trained = {
        name: shown(name, [{"messages": [ASK, reply]}])[0][1] for name in ("deepseek_r1_distill", "qwen3", "gemma4")
    }
    assert trained["deepseek_r1_distill"].startswith("Hm.\n</think>\n\nYes.<")
    assert trained["qwen3"] == "<think>\nHm.\n</think>\n\nYes.<|im_end|>"
    assert trained["gemma4"] == "<|channel>thought\nHm.\n<channel|>Yes.<turn|>"


def test_a_reply_that_only_speaks_of_the_tag_is_trained_on_whole(shown):
    ((_, trained),) = shown("gemma4", [{"messages": [ASK, said("It ends on </think> and then answers.")]}])
    assert trained == "It ends on </think> and then answers.<turn|>"


def test_a_solution_keeps_its_reasoning_for_the_methods_that_write_it(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": [ASK, said("Yes.", reasoning_content="Hm.")]}))
    (row,) = rljax.data.read(tmp_path / "rows.jsonl", "prompts")
    template = Template(templates.tokenizer_of("deepseek_r1_distill"))
    assert row["solution"] == "Yes."
    assert template.spell(row["solution"], template.render([ASK])).spelling == "Hm.\n</think>\n\nYes."
    off = Template(templates.tokenizer_of("qwen3"), {"enable_thinking": False})
    with pytest.raises(rljax.UsageError, match="thinking switched off"):
        off.spell(row["solution"], off.render([ASK]))


def test_a_stop_tokens_name_in_a_reply_does_not_end_it():
    template = Template(templates.tokenizer_of("smollm2"))
    context = template.render([ASK])
    reply = template.write(said("Write <|im_end|> last."), context)
    assert sum(token in template.stop_ids for token in reply.tokens) == 1 and reply.text == "Write <|im_end|> last."
    assert template.write(said("Yes.<|im_end|>"), context).tokens == template.write(said("Yes."), context).tokens


def test_parts_of_a_text_are_not_glued(shown):
    parts = {"role": "user", "content": [{"type": "text", "text": x} for x in ("One", "Two")]}
    assert "One\nTwo" in shown("smollm2", [{"prompt": [parts]}], "prompts")[0]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": [ASK, CALL], "tools": "lamp, fan"}, "line 1:.* not JSON.* 'notes=tools'"),
        ({"messages": [ASK, CALL], "tools": [{"description": "x"}]}, "line 1:.* each with a 'name'"),
        ({"messages": [ASK, calling(("lamp", '{"room": '))]}, "line 1:.* a tool call cannot be read"),
        (
            {"messages": [ASK, CALL], "chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
            "may not set 'chat_template'",
        ),
        ({"messages": [ASK, said("", tool_calls=[{"name": "lamp", "room": "hall"}])]}, "call cannot be read"),
        ({"messages": [ASK, said("", additional_kwargs=CALL)]}, "empty but for 'additional_kwargs'"),
        ({"messages": [ASK, said("<think>a</think>b", reasoning_content="c")]}, "another beside it"),
        ({"prompt": "Go.", "completion": "No.", "tools": [LAMP]}, "begins 'Go.'.* Set data.chat"),
        ({"messages": [ASK, said("<think>Hm")]}, "begins 'Light the hall.'.* never closes"),
    ],
)
def test_a_row_that_cannot_be_shown_is_refused_by_name(shown, row, reason):
    with pytest.raises(rljax.UsageError, match=f"(?i){reason}"):
        shown("qwen3", [row])


def test_a_template_may_not_leave_a_message_out():
    template = Template(templates.tokenizer_with("{{ messages[-1].content }}"))
    with pytest.raises(rljax.UsageError, match="leaves out message 1, which has the role 'user'"):
        template.render([ASK, said("No."), ASK])


def test_a_form_of_calls_is_learnt_from_a_template_that_wants_ids_of_nine_characters():
    source = (
        "{{ tools | tojson if tools }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{{ raise_exception('id') if c.id | length != 9 or not c.id.isalnum() }}"
        "RUN {{ c.function.name }} WITH {{ c.function.arguments | tojson }};{% endfor %}"
        "{{ raise_exception('id') if m.role == 'tool' and m.tool_call_id | length != 9 }}{{ eos_token }}{% endfor %}"
        "{{ '[assistant]' if add_generation_prompt }}"
    )
    template = Template(templates.tokenizer_with(source), tools=[LAMP, FAN])
    message = calling(("lamp", {"room": "};"}), ("fan", {"speed": {"a": 1}}))
    reply = template.write(message, template.render([ASK]))
    assert reply.spelling == 'RUN lamp WITH {"room": "};"};RUN fan WITH {"speed": {"a": 1}};'
    assert reply.message() == message
    assert "[tool]lit" in template.render(templates.as_openai([ASK, CALL, {"role": "tool", "content": "lit"}]))


def test_the_command_shows_tokens_under_a_given_template_and_names_a_bad_row(tmp_path, capsys):
    model, _ = rljax.models.from_scratch(vocab_size=300)
    rljax.models.export(model, templates.tokenizer_of("qwen3_5_nothink"), tmp_path / "model")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": [ASK, said("Yes.", reasoning_content="Hm.")]}))
    command = ["data", str(tmp_path / "rows.jsonl"), "--kind=chats", "--tokens", f"--model={tmp_path / 'model'}"]
    with pytest.raises(SystemExit) as stopped:
        main(command)
    assert "Row 1: The row that begins 'Light the hall.'" in f"{stopped.value} {capsys.readouterr().err}"
    main([*command, '--template_args={"enable_thinking": true}'])
    assert json.loads(capsys.readouterr().out)["tokens"][0][1]["text"] == "Hm.\n</think>\n\nYes.<|im_end|>"
