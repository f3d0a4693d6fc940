"""Reads which chips a CUDA library has machine code for, from the headers of its fat binaries."""

import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vllm_ds4_overlay.hardware.cards import Capability

Version = tuple[int, int]
_MAGIC = struct.pack("<IH", 0xBA55ED50, 1)
_HEADER = struct.Struct("<6xHQ")  # its own size, and that of the images after it
_IMAGE = struct.Struct("<H2xIQ8xHHI")  # kind, header size, size, version, architecture
_SECTION = struct.Struct("<I20xQQ")  # of an ELF file: name, offset, size
_PTX = 1


@dataclass(frozen=True)
class Image:
    capability: Capability
    ptx: Version | None  # the PTX version; None for machine code

    def runs_on(self, chip: Capability) -> bool:
        return self.capability <= chip and (bool(self.ptx) or self.capability[0] == chip[0])


def ptx_needed(library: Path, chip: Capability) -> Version | None:
    """The newest PTX that the driver must compile to run this library on the chip, if any."""
    usable = ([image for image in images if image.runs_on(chip)] for images in _fatbins(library))
    only_ptx = [images for images in usable if all(image.ptx for image in images)]
    return max((image.ptx for images in only_ptx for image in images if image.ptx), default=None)


def _fatbins(library: Path) -> Iterator[list[Image]]:
    """The images of each fat binary in a library, which has one for each source file."""
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        position, end = _section(data, b".nv_fatbin\0")
        while (position := data.find(_MAGIC, position, end)) >= 0:
            header_bytes, size = _HEADER.unpack_from(data, position)
            position += header_bytes
            last, images = position + size, []
            while position < last:
                kind, header_bytes, size, minor, major, arch = _IMAGE.unpack_from(data, position)
                images.append(Image(divmod(arch, 10), (major, minor) if kind == _PTX else None))
                position += max(header_bytes + size, _IMAGE.size)
            yield images


def _section(data: mmap.mmap, name: bytes) -> tuple[int, int]:
    first, stride, count, names = struct.unpack_from("<Q10xHHH", data, 0x28)
    sections = [_SECTION.unpack_from(data, first + n * stride) for n in range(count)]
    for label, offset, size in sections:
        start = sections[names][1] + label
        if data[start : start + len(name)] == name:
            return offset, offset + size
    return 0, 0
