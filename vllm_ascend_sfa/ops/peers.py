"""The other ranks, as an operator that communicates knows them."""

from dataclasses import dataclass

from torch.distributed import ProcessGroup


@dataclass(frozen=True)
class Peers:
    """By default, a rank that is alone."""

    group: ProcessGroup | None = None
    communicator: str = ""
    """The name of an HCCL communicator of the same ranks, in which only the vendor's may run."""

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def size(self) -> int:
        return 1 if self.group is None else self.group.size()


ALONE = Peers()
