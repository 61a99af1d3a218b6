"""The networks of control agents, and their distributions over actions."""
