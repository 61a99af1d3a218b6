"""Stored names of functions that have another name today. One that has only moved is found without an entry."""

RENAMED: dict[str, str] = {}
