"""Several hosts that share a folder of TFDS data."""

import concurrent.futures
import errno
import json
import time

import filelock

from rljax import data


def test_one_prepares_while_the_other_waits_and_a_read_only_folder_is_read(tmp_path, monkeypatch, messages):
    import tensorflow_datasets as tfds
    import tensorflow_datasets.text.gsm8k

    file = tmp_path / "rows.jsonl"
    file.write_text(json.dumps({"question": "Why?", "answer": "So.\n#### 1"}))
    preparations = []
    prepare = tfds.core.GeneratorBasedBuilder._download_and_prepare

    def slowly(*arguments, **options):
        preparations.append(arguments)
        deadline = time.monotonic() + 10
        while not any("Waiting for another process" in line for line in messages) and time.monotonic() < deadline:
            time.sleep(0.01)
        return prepare(*arguments, **options)

    def local(_, urls):
        return dict.fromkeys(urls, file) if isinstance(urls, dict) else file

    def read(split):
        return [row["question"] for row in data.from_tfds(split, name="gsm8k", data_dir=str(tmp_path / "tfds"))]

    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(tfds.core.GeneratorBasedBuilder, "_download_and_prepare", slowly)
    for method in ("download", "download_and_extract"):
        monkeypatch.setattr(tfds.download.DownloadManager, method, local)
    with concurrent.futures.ThreadPoolExecutor(2) as hosts:  # each opens the lock for itself, as a process would
        assert list(hosts.map(read, ["train", "test"])) == [["Why?"]] * 2
    assert len(preparations) == 1

    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    assert read("train") == ["Why?"]
