"""What a machine must have before anything here may start Mooncake."""

import ctypes.util
import os


def what_is_missing():
    if ctypes.util.find_library("ibverbs") is None:
        return "Mooncake needs the system package libibverbs1"
    outside = "Mooncake listens on every interface, so run this through tests/transfer/isolated"
    return os.getenv("NO_NAMESPACE", outside)
