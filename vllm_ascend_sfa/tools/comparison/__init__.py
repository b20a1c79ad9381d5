"""An engine's logprobs as plain data, and how far they may be from another's."""
