"""`--check scaling`: whether several ranks give the optimizer the gradient that one would, on the same samples."""
