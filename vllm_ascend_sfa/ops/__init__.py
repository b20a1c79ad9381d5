"""Operators: one folder for each family, and the code that chooses and probes their candidates.

In shapes, T is tokens, N heads and K the top-k. No operator reads device data on the host, so a
graph can hold any of them.
"""
