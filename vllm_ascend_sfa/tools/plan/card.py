"""The card that a plan is made for."""

import re
from typing import NamedTuple

from vllm_ascend_sfa.errors import ConfigurationError

# The GiB of one device, and the devices of one host. An A3 package counts as two devices.
_CHIPS = {"A2": (64, 8), "A3": (64, 16), "950": (112, 8)}
_UNITS = {"G": 2**30, "GB": 2**30, "GIB": 2**30, "M": 2**20, "MB": 2**20, "MIB": 2**20}
_SIZE = re.compile(rf"(\d{{1,9}}(?:\.\d+)?) *({'|'.join(_UNITS)})")


class Card(NamedTuple):
    chip: str | None
    memory: int

    @classmethod
    def parse(cls, text: str) -> "Card":
        """From "A3", "64GiB" or "A2:32GiB". Memory is sold in binary units, so GB means GiB."""
        chip, colon, size = (part.strip() for part in text.upper().partition(":"))
        if chip in _CHIPS and not colon:
            return cls(chip, _CHIPS[chip][0] << 30)
        match = _SIZE.fullmatch(size if colon else chip)
        if match is None or not float(match[1]) or (colon and chip not in _CHIPS):
            raise ConfigurationError(
                f"--card {text}",
                "it is neither a card nor a memory size",
                f"Use {', '.join(_CHIPS)}, a size such as 64GiB, or both as in A2:32GiB",
            )
        return cls(chip if colon else None, int(float(match[1]) * _UNITS[match[2]]))

    @property
    def per_host(self) -> int | None:
        return _CHIPS[self.chip][1] if self.chip else None

    def __str__(self) -> str:
        return f"{self.chip or 'a card'} with {self.memory / 2**30:g} GiB"
