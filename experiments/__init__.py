"""The shipped experiments. Each file has `get_config(variant)`, and runs by itself as an absl binary."""
