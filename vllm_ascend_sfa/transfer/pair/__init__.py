"""Prefill/decode disaggregation: each decode rank reads its own rows out of the prefill's caches.

1. The prefill's scheduler leases a finished prompt's blocks, and replies with a ticket.
2. A proxy copies the ticket into the decode's request, whose scheduler allocates blocks.
3. Each decode rank shows the ticket and the prompt's hash, and learns where the rows are.
4. It reads them through Mooncake, and asks whether the lease still stands.
5. The decode's scheduler ends the lease, or else its time does.
"""
