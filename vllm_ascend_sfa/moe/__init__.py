"""The mixture of experts: its router, its weights and the exchange of tokens."""
