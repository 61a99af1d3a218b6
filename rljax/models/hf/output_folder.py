"""Replacing the model or agent in a folder: all its files and no others, and only once the new ones are complete."""

import contextlib
import os
import pathlib
import re
import shutil
import tempfile
from collections.abc import Iterator

from rljax.errors import require
from rljax.models.hf import model_files

BASE = "base"  # the folder in which an adapter may have its base
_TEMPLATES = "additional_chat_templates"
_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
_CONFIGS = ("config.json", model_files.ADAPTER)  # without one, nothing loads a folder
_AGENT = "agent.jaxexport"  # nor without this, if it holds a control agent
_AGENT_FILES = {_AGENT, "agent_memory.jaxexport", "agent.json", "agent_usage.py"}
# The names that transformers and PEFT read.
_MODEL_FILES = {
    *_CONFIGS, *_INDEXES, "generation_config.json", "adapter_model.safetensors", "adapter_model.bin", "tf_model.h5",
    "flax_model.msgpack", "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json",
    "added_tokens.json", "chat_template.jinja", "chat_template.json", "preprocessor_config.json",
    "processor_config.json", "video_preprocessor_config.json",
}  # fmt: skip
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin")
# In a folder without a model, files of such general names are the user's own.
_VOCABULARIES = {"vocab.json", "vocab.txt", "merges.txt", "spiece.model", "sentencepiece.bpe.model", "tekken.json"}


def check_replaceable(folder: pathlib.Path) -> None:
    """Raises if writing a model to `folder` would overwrite something that is not a model."""
    require(not folder.is_file(), f"{folder} is a file, where a folder is needed.")
    config = folder / "config.json"
    require(
        not config.exists() or "model_type" in model_files.read_json(config),
        f"{config} is not a model's config, and an export would replace it. Name another folder.",
    )


@contextlib.contextmanager
def replacing(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields an empty folder to write a model into. Unless the block raises, that model then replaces `folder`'s."""
    check_replaceable(folder)
    existed = folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    new = pathlib.Path(tempfile.mkdtemp(prefix="unfinished-export-", dir=folder))  # on the same disk, to be renamed
    try:
        yield new
        _install(new, folder)
    finally:
        shutil.rmtree(new)
        if not existed:
            _remove_if_empty(folder)


def base_of(folder: pathlib.Path) -> pathlib.Path | None:
    """Returns the path that a folder's adapter names as its base, or None if it has no adapter. It may not exist."""
    name = model_files.read_json(folder / model_files.ADAPTER).get("base_model_name_or_path")
    return pathlib.Path(name).expanduser().resolve() if name else None


def _install(new: pathlib.Path, folder: pathlib.Path) -> None:
    """Moves the model in `new` into `folder`, in place of the one there. A failure leaves `folder` as it was."""
    resolved = folder.resolve()
    require(base_of(new) != resolved, f"{folder} holds this adapter's base. The adapter needs its own folder.")
    outgoing = _model_files(folder)
    if _contains_its_base(folder) and base_of(new) != resolved / BASE:
        outgoing += _model_files(folder / BASE)
    if _contains_its_base(new):
        config = model_files.read_json(new / model_files.ADAPTER)
        model_files.write_json(new / model_files.ADAPTER, config | {"base_model_name_or_path": str(resolved / BASE)})

    incoming = {path: folder / path.relative_to(new) for path in new.rglob("*") if path.is_file()}
    for path, target in incoming.items():
        is_free = target in outgoing or not os.path.lexists(target)
        require(is_free, f"{target} is in the way, and is no part of the model in {folder}. Name another folder.")
        with path.open("rb+") as file:
            os.fsync(file.fileno())

    # The old files are deleted last, so even a process that is killed loses none of them.
    old = pathlib.Path(tempfile.mkdtemp(prefix="replaced-model-", dir=folder))
    # The configs leave first and arrive last, so that a mix of two models never loads.
    moves = [(path, old / path.relative_to(folder)) for path in sorted(outgoing, key=_is_config, reverse=True)]
    moves += [(path, incoming[path]) for path in sorted(incoming, key=_is_config)]
    try:
        _move_all_or_none(moves)
    except BaseException:  # if an old file could not be moved back, it is kept here
        if not any(path.is_symlink() or path.is_file() for path in old.rglob("*")):
            shutil.rmtree(old)
        raise
    shutil.rmtree(old)
    for emptied in sorted({path.parent for path in outgoing} - {folder}, reverse=True):
        _remove_if_empty(emptied)


def _move_all_or_none(moves: list[tuple[pathlib.Path, pathlib.Path]]) -> None:
    begun = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            begun.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(begun):
            if os.path.lexists(target):
                target.rename(source)
        raise


def _model_files(folder: pathlib.Path) -> list[pathlib.Path]:
    """Lists the files in a folder that belong to its model, as opposed to the user's own."""
    names = set(_MODEL_FILES)
    if any((folder / name).exists() for name in (*_CONFIGS, "tokenizer_config.json")):
        names |= _VOCABULARIES
    if (folder / _AGENT).exists():
        names |= _AGENT_FILES
    for index in _INDEXES:  # shards can have any names
        with contextlib.suppress(ValueError):  # a damaged index is replaced all the same
            shards = model_files.read_json(folder / index).get("weight_map", {}).values()
            names |= {shard for shard in shards if shard.endswith((".safetensors", ".bin"))}
    found = [path for path in folder.iterdir() if path.name in names or _WEIGHTS.fullmatch(path.name)]
    found += folder.glob(f"{_TEMPLATES}/*.jinja")
    return [path for path in found if not path.is_dir()]


def _contains_its_base(folder: pathlib.Path) -> bool:
    """Whether the folder holds an adapter whose base model is in the subfolder `BASE`."""
    return (folder / BASE).is_dir() and base_of(folder) == folder.resolve() / BASE


def _is_config(path: pathlib.Path) -> bool:
    return path.name in (*_CONFIGS, _AGENT)


def _remove_if_empty(folder: pathlib.Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
