"""What is set once for a whole process, before its first computation."""

from ml_collections import ConfigDict

from rljax.runtime import _compile_cache, _display


def prepare_process(config: ConfigDict) -> None:
    _display.show_messages()
    _compile_cache.enable(config.compile_cache)
