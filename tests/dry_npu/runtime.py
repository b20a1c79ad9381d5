"""The functions that cann/ offers to Python."""

import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_ssize_t, c_uint32, c_uint64, c_void_p

# Global, so that the binding finds the runtime's functions, as it would by linking to CANN.
runtime = ctypes.CDLL("libascendcl.so", ctypes.RTLD_GLOBAL)
Hook = ctypes.CFUNCTYPE(c_int, c_char_p, c_ssize_t, c_ssize_t, c_char_p)

for name, result, *parameters in (
    ("aclGetRecentErrMsg", c_char_p),
    ("dry_accept", None, c_size_t, c_char_p),
    ("dry_buffer_mb", c_uint32, c_char_p),
    ("dry_collectives", c_uint32, c_char_p),
    ("dry_count", c_uint64, c_size_t),
    ("dry_fail", c_int, c_char_p),
    ("dry_forget_verdicts", None),
    ("dry_leave_table", None, c_void_p),
    ("dry_note", None, c_char_p),
    ("dry_progress", c_uint64, c_ssize_t, c_ssize_t),
    ("dry_set_hook", None, Hook),
    ("dry_swap_allocator_keys", None, c_void_p),
    ("dry_take_launches", c_char_p),
    ("dry_trace_exchange", None, c_char_p, c_size_t, c_uint32),
    ("dry_wrote", c_int, c_void_p, c_size_t),
):
    function = getattr(runtime, name)
    function.restype, function.argtypes = result, parameters


class CardError(RuntimeError):
    """What would fail, hang or go wrong on a card."""
