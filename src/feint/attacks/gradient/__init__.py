"""White-box attacks that follow the gradient inside a fixed budget."""
