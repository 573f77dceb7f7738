"""A region as a run keeps it. It may have most of a model's neurons, and a run may have hundreds of regions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class PackedRegion(Mapping[str, list[int]]):
    """Each block's units are the bits of a hexadecimal number, and are listed only when they are asked for."""

    masks: dict[str, str]

    @classmethod
    def of(cls, region: Mapping[str, list[int] | str]) -> "PackedRegion":
        if isinstance(region, PackedRegion):
            return region
        return cls({key: own if isinstance(own, str) else _mask(own) for key, own in region.items()})

    def __getitem__(self, key: str) -> list[int]:
        return [unit for unit, bit in enumerate(reversed(f"{int(self.masks[key], 16):b}")) if bit == "1"]

    def __contains__(self, key: object) -> bool:
        return key in self.masks

    def __iter__(self) -> Iterator[str]:
        return iter(self.masks)

    def __len__(self) -> int:
        return len(self.masks)


def _mask(units: list[int]) -> str:
    return hex(sum(1 << unit for unit in set(units)))
