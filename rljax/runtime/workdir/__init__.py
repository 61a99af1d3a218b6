"""What a run stores: its config, its checkpoints, and the formats of earlier releases."""
