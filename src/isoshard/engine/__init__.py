"""The engine runs a step of any network under any objective, and keeps the sharded state."""
