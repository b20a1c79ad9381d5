"""`check`: running engines, and judging them against transformers or a record."""
