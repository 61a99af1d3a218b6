"""Hugging Face's format: loading, exporting, PEFT adapters and merging."""
