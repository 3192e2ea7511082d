"""The ranks' output, on its way to the terminal and to files."""
