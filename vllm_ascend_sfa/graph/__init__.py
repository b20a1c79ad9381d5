"""Full decode graphs: capture, the update of their host arguments, and replay."""
