"""These tests need the dry NPU: `make test-npu`, or `tests/dry_npu/run pytest FOLDER`.

`unit/` uses the NPU in the tests' own process, and `engines/` forks workers, which a process that
has used one cannot do. So each folder takes a pytest run of its own.
"""

from tests import dry_npu

collect_ignore_glob = [] if dry_npu.is_active() else ["*"]
