"""Training steps: their speed beside the peers', where their time goes, and how they converge."""
