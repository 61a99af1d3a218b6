"""Other libraries' environments and agents, as text environments."""
