"""The types that the families' files share. transformers is slow to import, so only type checkers see its class."""

from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import transformers

Config: TypeAlias = "transformers.PretrainedConfig"
JsonObject: TypeAlias = dict[str, Any]  # the contents of a file such as config.json, or of a section of one
Fields: TypeAlias = dict[str, Any]  # keyword arguments for `Architecture`
