"""Ascend NPUs. `environment` and `placement` import without torch_npu."""
