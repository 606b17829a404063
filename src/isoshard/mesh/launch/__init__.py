"""Starting local ranks, or joining torchrun's."""
