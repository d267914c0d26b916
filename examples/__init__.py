"""Training algorithms as users write them. docs/examples.md has their commands and results."""
