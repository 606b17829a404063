"""Commands that examine a layout rather than train with it."""
