"""Methods for a worker, as its `worker_extension_cls`. They work only on the dry NPU."""

import os

from tests.dry_npu.calls import CHIPS


class LaunchProbes:
    def watch_launches(self):
        from tests.dry_npu import card

        self._launches_before = card.launches()

    def launched_kernels(self):
        """The names of the kernels that have run since `watch_launches`."""
        return sorted({call.kernel for call in self._watched()})

    def launch_faults(self):
        """Those of the same calls that are not exact on the AI Core, as lines of text."""
        from tests.dry_npu import card

        # torch_npu chooses other kernels for a 950, and only that chip has fp8.
        chips = ["950"] if os.environ["DRY_NPU_CHIP"] == "950" else CHIPS
        return card.faults(self._watched(), chips)

    def _watched(self):
        from tests.dry_npu import card

        return card.launches() - self._launches_before
