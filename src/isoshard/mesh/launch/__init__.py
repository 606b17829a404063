"""These modules start local ranks, or join torchrun's."""
