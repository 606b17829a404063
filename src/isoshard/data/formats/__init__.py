"""Readers that turn files into rows, and rows into documents."""
