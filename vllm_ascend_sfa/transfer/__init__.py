"""Moving cache rows between engines, to a shared pool, and to host memory."""
