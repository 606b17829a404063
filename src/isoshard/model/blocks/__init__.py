"""The parts of a model. Each block builds its own module, and states its own footprint."""
