"""The run that owns its steps: its data, its budget and its checkpoints."""
