"""Whole commands, their saving and data preparation, and the planner's accuracy."""
