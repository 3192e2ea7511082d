"""The keeper, the template, the store, and what /proc says. Standard library only."""
