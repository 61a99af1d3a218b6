"""What an export does to the folder that it is written to, and what transformers 4 finds there."""

import errno
import itertools
import json
import pathlib
import shutil

import pytest
import transformers
from helpers import tiny

from rljax import UsageError, models
from rljax.cli import main
from rljax.models import scratch
from rljax.models.hf import exporting, model_files

STORED = pathlib.Path(__file__).parents[1] / "stored/format_1"
OLD_MODEL = [
    "model-00001-of-00002.safetensors", "pytorch_model.bin", "special_tokens_map.json", "added_tokens.json",
    "vocab.json", "merges.txt", "tokenizer.model", "chat_template.json", "additional_chat_templates/tool_use.jinja",
    "adapter_model.safetensors",
]  # fmt: skip
USERS = [
    "README.md", "model.safetensors.bak", "model_best.safetensors", "tokenizer_notes.txt", "model-0.partial",
    "notes/config.json", "base/model.safetensors",
]  # fmt: skip


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def add(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")


@pytest.fixture
def used(tmp_path):
    """A folder with another model in it, and with the user's own files."""
    folder = tmp_path / "used"
    models.export(*tiny("xyz"), folder)
    add(folder, [*OLD_MODEL, *USERS, "odd_shard.safetensors"])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"x": "odd_shard.safetensors"}}))
    return folder


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED / "lora", tmp_path / "run")


def export(run, output, *flags):
    main(["export", f"--workdir={run}", f"--output={output}", *flags])


@pytest.mark.parametrize("command", ["export", "merge", "python"])
def test_the_old_models_files_are_replaced_all_and_only(command, used, run, tmp_path):
    models.export(*tiny(), tmp_path / "source")
    write = {
        "export": lambda folder: export(run, folder, "--overwrite"),
        "merge": lambda folder: main(
            ["merge", f"{tmp_path}/source", f"--base={tmp_path}/source", f"--output={folder}", "--overwrite"]
        ),
        "python": lambda folder: models.export(*tiny(), folder),
    }[command]
    write(used)
    write(tmp_path / "fresh")
    add(tmp_path / "fresh", USERS)
    assert contents(used) == contents(tmp_path / "fresh")


def test_an_adapter_and_its_base_replace_a_model_and_are_replaced_by_one(run, tmp_path):
    folder = tmp_path / "out"
    export(run, folder)
    add(folder, ["README.md"])
    whole = contents(folder)
    export(run, folder, "--adapter", "--overwrite")
    adapter = contents(folder)
    assert "model.safetensors" not in adapter and models.load(folder)[0].lora_rank
    add(folder, ["special_tokens_map.json", "base/special_tokens_map.json"])
    export(run, folder, "--adapter", "--overwrite")
    assert contents(folder) == adapter
    export(run, folder, "--overwrite")
    assert contents(folder) == whole


def test_an_adapter_never_replaces_the_base_that_it_needs(run, tmp_path):
    folder = tmp_path / "out"
    export(run, folder, "--adapter")
    models.export_adapter(*models.load(folder), folder, str(folder / "base"))
    assert models.load(folder)[0].lora_rank

    header = json.loads((run / "config.json").read_text())
    header["config"]["model"]["name"] = str(folder / "base")
    (run / "config.json").write_text(json.dumps(header))
    before = contents(folder)
    with pytest.raises(SystemExit, match="holds this adapter's base"):
        export(run, folder / "base", "--adapter", "--overwrite")
    assert contents(folder) == before


def test_what_is_not_an_exported_model_is_never_replaced(used, run):
    before = contents(run) | contents(used)
    with pytest.raises(UsageError, match="not a model's config"):
        models.export(*tiny(), run)
    with pytest.raises(SystemExit, match="belongs to a run"):
        export(run, run / "model", "--overwrite")
    with pytest.raises(SystemExit, match=r"base/model\.safetensors is in the way"):
        export(run, used, "--adapter", "--overwrite")
    with pytest.raises(SystemExit, match="is not empty"):
        export(run, used)
    assert contents(run) | contents(used) == before


def test_a_failure_at_any_point_changes_nothing(used, monkeypatch):
    before = contents(used)

    def fill_the_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(model_files, "write_tokenizer", fill_the_disk)
        models.export(*tiny(), used)
    assert contents(used) == before

    rename = pathlib.Path.rename
    for fatal in itertools.count():
        calls = itertools.count()

        def interrupted(source, target, calls=calls, fatal=fatal):
            if next(calls) == fatal:
                raise KeyboardInterrupt
            return rename(source, target)

        monkeypatch.setattr(pathlib.Path, "rename", interrupted)
        try:
            models.export(*tiny(), used)
            break
        except KeyboardInterrupt:
            assert contents(used) == before
    assert fatal > len(OLD_MODEL)


def test_a_missing_tokenizer_is_named(tmp_path):
    with pytest.raises(UsageError, match="has no tokenizer"):
        model_files.read_tokenizer(tmp_path)


def test_a_stored_runs_tokenizer_is_exported_as_both_versions_read_it(run, tmp_path):
    file = run / "model/tokenizer_config.json"
    # As transformers 5 saves a tokenizer with extra tokens, and so as format 1 holds it.
    extra = {"extra_special_tokens": ["<|end|>"], "image_token": "<|end|>"}
    file.write_text(json.dumps(json.loads(file.read_text()) | extra))
    export(run, tmp_path / "out")

    settings = json.loads((tmp_path / "out/tokenizer_config.json").read_text())
    assert settings["extra_special_tokens"] == {"image_token": "<|end|>"}  # version 4 fails on a list
    assert settings["additional_special_tokens"] == ["<|end|>"]
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert "token_type_ids" not in settings["model_input_names"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert [tokenizer.eos_token, tokenizer.image_token, *tokenizer.extra_special_tokens] == ["<|end|>"] * 3
    assert tokenizer.chat_template == (run / "model/chat_template.jinja").read_text()


@pytest.mark.parametrize(
    ("config", "older"),
    [
        (dict(rope_theta=50.0, rope_parameters=dict(rope_theta=700.0)), dict(rope_theta=700.0)),
        (
            dict(rope_theta=50.0, rope_parameters=dict(type="linear", factor=3.0)),
            dict(rope_theta=50.0, rope_scaling=dict(type="linear", rope_type="linear", factor=3.0)),
        ),
        (dict(model_type="qwen3_moe", num_local_experts=8), dict(num_experts=8)),
    ],
)
def test_the_config_has_the_keys_that_transformers_4_reads(config, older):
    written = exporting.as_written(scratch.describe_scratch("abc", config)[0])
    assert json.loads(written.config_json).items() >= older.items()
    assert exporting.as_written(written) == written
