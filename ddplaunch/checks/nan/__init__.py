"""Whether the model's weights have become non-finite."""
