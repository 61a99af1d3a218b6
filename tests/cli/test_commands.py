import json
import os
import sys

import jax
import numpy as np
import pytest
import torch
import transformers
from helpers import lines, quick, run_forked, smoke, untimed

import rljax
from rljax import claim_files
from rljax.cli import main
from rljax.experiments import toy

OWN_EXPERIMENT = """
import rljax

def words(split):
    return [{"prompt": f"{split} {i}"} for i in range(8)]

def get_config(variant=""):
    rewards = {"short": lambda completions: [1 / (1 + len(text)) for text in completions]}
    rewards["other"] = lambda completions: [-1] * len(completions)
    return rljax.text_config(variant, source=words, rewards=rewards)

if __name__ == "__main__":
    rljax.run_experiment(get_config)
"""


def printed(capsys, *argv):
    capsys.readouterr()
    main(list(map(str, argv)))
    return capsys.readouterr().out


def test_train_eval_sample_and_export(tmp_path, capsys):
    workdir, output = f"--workdir={tmp_path / 'run'}", tmp_path / "export"
    main(["train", "--config=arithmetic:grpo,smoke", "--config.model.lora_rank", "2", workdir])
    result = json.loads(printed(capsys, "eval", workdir))
    assert result["step"] == 3
    assert {f"eval/{key}": value for key, value in result.items() if key != "step"}.items() <= (
        lines(tmp_path / "run")[-1].items()
    )

    main(["export", workdir, f"--output={output}"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(output)
    inputs = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)["input_ids"]
    generated = transformers.AutoModelForCausalLM.from_pretrained(output).generate(
        torch.tensor([inputs]), max_new_tokens=8
    )
    expected = tokenizer.decode(generated[0, len(inputs) :], skip_special_tokens=True) + "\n"
    greedy = ["--prompt=Hi", "--temperature=0", "--max_new_tokens=8"]
    assert printed(capsys, "sample", workdir, *greedy) == expected
    assert printed(capsys, "sample", f"--model={output}", *greedy) == expected
    with pytest.raises(SystemExit, match="not empty"):
        main(["export", workdir, f"--output={output}"])


def test_a_users_file_is_a_binary_whose_run_the_command_resumes_and_evaluates(tmp_path, capsys):
    file, workdir = tmp_path / "mine.py", f"--workdir={tmp_path / 'run'}"
    file.write_text(OWN_EXPERIMENT)
    as_main = f"import runpy; runpy.run_path({str(file)!r}, run_name='__main__')"
    run_forked([sys.executable, "-c", as_main, "--variant=smoke", "--config.steps=1", workdir])
    main(["train", f"--config={file}:smoke", workdir])
    assert json.loads(printed(capsys, "eval", workdir))["score"] == lines(tmp_path / "run")[3]["eval/score"] > 0
    file.unlink()
    assert printed(capsys, "sample", workdir, "--prompt=a", "--max_new_tokens=8")


def test_a_run_made_from_python_is_evaluated_and_its_record_names_no_code_to_run(tmp_path, capsys):
    rljax.train(smoke(), tmp_path)
    assert "score" in json.loads(printed(capsys, "eval", f"--workdir={tmp_path}"))
    header = tmp_path / "config.json"
    header.write_text(header.read_text().replace("arithmetic:sums", "os:getcwd"))
    with pytest.raises(SystemExit, match="os:getcwd"):
        main(["eval", f"--workdir={tmp_path}"])


def test_sample_prompts_in_plain_text_if_the_run_did(tmp_path, capsys):
    rljax.train(smoke({"steps": 0}, toy), tmp_path)
    flags = ["sample", f"--workdir={tmp_path}", "--prompt=cabad=", "--samples=16", "--max_new_tokens=8"]
    assert printed(capsys, *flags) == printed(capsys, *flags, "--plain") != printed(capsys, *flags, "--system=b")


def test_from_python_a_model_is_asked_as_its_run_asked_it(tmp_path, capsys):
    rljax.train(smoke({"steps": 0, "data.system_prompt": "Be brief."}), tmp_path)
    chat, short = [{"role": "user", "content": "Hi"}], dict(max_new_tokens=8)
    (reply,) = rljax.sample(tmp_path, ["Hi"], **short)
    assert [reply] == rljax.sample(tmp_path, [chat], **short) != rljax.sample("scratch", ["Hi"], **short)
    assert [reply] == rljax.sample("scratch", [[{"role": "system", "content": "Be brief."}, *chat]], **short)
    assert printed(capsys, "sample", f"--workdir={tmp_path}", "--prompt=Hi", "--max_new_tokens=8") == f"{reply}\n"
    for prompts in ("Hi", chat, []):
        with pytest.raises(rljax.UsageError, match="must be a list"):
            rljax.sample(tmp_path, prompts)


def test_an_edit_to_the_users_function_is_pointed_out_on_resuming(tmp_path, messages):
    for i, reward in enumerate(("1 / (1 + len(text))", "1 / (1 + len(text))", "len(text)")):
        (tmp_path / str(i)).mkdir()
        (file := tmp_path / str(i) / "edited.py").write_text(OWN_EXPERIMENT.replace("1 / (1 + len(text))", reward))
        main(["train", f"--config={file}:smoke", "--config.steps=0", f"--workdir={tmp_path / 'run'}"])
        assert any("<lambda> changed since" in line for line in messages) == (i == 2)


def test_ctrl_c_says_where_the_run_will_resume(tmp_path, messages):
    def impatient(completions, trainer_state):
        if trainer_state.global_step == 1:
            raise KeyboardInterrupt
        return [1.0] * len(completions)

    config = quick({"checkpoint.every": 1})
    config.rewards.impatient = rljax.rewards.weighted(impatient)
    with pytest.raises(KeyboardInterrupt):
        rljax.train(config, tmp_path)
    assert messages[-1].startswith("The same command resumes from step 1.")


def test_list_ends_quietly_when_its_reader_has_gone(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        main(["list"])
        assert os.path.samestat(os.fstat(writer), os.stat(os.devnull))


def test_list(capsys):
    rows = {(row["experiment"], row["name"]): row for row in json.loads(printed(capsys, "list", "--json"))}
    assert rows["arithmetic", "grpo"]["paper"] == "DeepSeekMath, arXiv:2402.03300"
    assert (rows["arithmetic", "psr"]["claim"], rows["control", "ppo"]["claim"]) == ("nsr", "control_ppo")
    assert rows["arithmetic", "ghpo"]["holds"] is claim_files.results()["ghpo"]["holds"]
    assert rows["arithmetic", "remix"]["from_description"] and not rows["arithmetic", "grpo"]["from_description"]
    table = {line.split()[0]: " ".join(line.split()) for line in printed(capsys, "list").splitlines() if line}
    assert table["her"] == "her control holds Hindsight Experience Replay, arXiv:1707.01495"
    assert table["recovery"].startswith("recovery control none Recovery RL")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.rollout.group_sise=4", "Did you mean 'rollout.group_size'"),
        ("--config=arithmetic:gpro", "Did you mean 'grpo'"),
        ("--config=aritmetic", "Did you mean 'arithmetic'"),
        ("--config=missing.py", "no experiment file"),
        ("--config.model.name=/no/such/model", "Unknown model '/no/such/model'"),
        ("--config.model.dtype=float16", "model.dtype"),
        ("--config.mesh.tp=64", "needs 64 devices"),
        ("--config.rollout.group_size=1", "group_size is 1"),
        ("--config.rollout.temperature=0", "temperature"),
        ("--config.rollout.top_p=1.5", "top_p"),
        ("--config.recipe.minibatches=0", "at least 1"),
        ("--config.optimizer.learning_rate=-1", "at least 0"),
        ("--config.data.path=/no/such/file.jsonl", "Cannot read /no/such/file.jsonl"),
        ("--config.data.max_prompt_tokens=3", "longer than 3 tokens"),
        ("--config.init_from=/no/such/run", "not the workdir of a run"),
        ("--steps=3", "Unrecognized arguments"),
    ],
)
def test_bad_input_gets_one_paragraph_and_leaves_no_run_behind(flag, message, tmp_path):
    with pytest.raises(SystemExit, match=message) as exit_:
        main(["train", "--config=arithmetic:smoke", flag, f"--workdir={tmp_path}"])
    assert "\n" not in str(exit_.value)
    assert not (tmp_path / "config.json").exists()


def test_a_short_form_of_toy_is_learnt(tmp_path):
    """The reply must end on the prompt's first symbol. A model that ignores the prompt scores 0.25 at most."""
    task = {"ending": (0,), "length": 3, "held_out": 16}
    model = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 64}
    changes = {f"data.source.{key}": value for key, value in task.items()}
    changes |= {f"model.scratch.{key}": value for key, value in model.items()}
    changes |= {"steps": 70, "rollout.prompts": 8, "rollout.max_new_tokens": 3, "optimizer.learning_rate": 3e-3}
    rljax.train(rljax.config.override(toy.get_config(), changes), tmp_path)
    first, *_, last = untimed(tmp_path)
    assert first["eval/score"] < 0.2 and last["eval/score"] > 0.7


def test_smoke_runs_have_a_gradient(tmp_path):
    state = rljax.train(toy.get_config("smoke"), tmp_path)
    assert all(line["grad_norm"] > 0 for line in lines(tmp_path)[1:])
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state.train.policy.params))
