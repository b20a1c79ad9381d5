"""`doctor`: whether this installation and its cards can serve."""
