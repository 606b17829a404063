"""How weights and activations are cut, and the layers that work on the cuts."""
