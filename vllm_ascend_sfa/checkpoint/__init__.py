"""Checkpoint formats: what each holds, and how it is checked and loaded."""
