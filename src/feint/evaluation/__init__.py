"""The verdict on a model, and the figures that report it."""
