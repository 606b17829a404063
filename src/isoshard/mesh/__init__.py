"""Layouts, axes, launch and transport."""
