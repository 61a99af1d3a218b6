"""The text games that ship with rljax."""
