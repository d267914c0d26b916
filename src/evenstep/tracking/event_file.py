"""TensorBoard's event files: `Event` protocol buffers in TFRecord frames.

Scalars need so little of the format that writing it here spares the library and its import.
"""

import struct
from collections.abc import Mapping


def opening(wall_time: float) -> bytes:
    """The version, and a session start that makes a reader drop what it holds of earlier files."""
    version = _event(wall_time, 0, _nested(3, b"brain.Event:2"))
    return version + _event(wall_time, 0, _nested(7, b"\x08\x01"))


def scalars(wall_time: float, step: int, values: Mapping[str, float]) -> bytes:
    summary = b"".join(
        _nested(1, _nested(1, tag.encode()) + b"\x15" + _float32(value))
        for tag, value in values.items()
    )
    return _event(wall_time, step, _nested(5, summary))


def _event(wall_time: float, step: int, content: bytes) -> bytes:
    event = b"\x09" + struct.pack("<d", wall_time) + b"\x10" + _varint(step) + content
    length = struct.pack("<Q", len(event))
    return length + _masked_crc(length) + event + _masked_crc(event)


def _nested(field: int, content: bytes) -> bytes:
    return bytes([field << 3 | 2]) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _float32(value: float) -> bytes:
    try:
        return struct.pack("<f", value)
    except OverflowError:
        return struct.pack("<f", value * float("inf"))


def _crc32c_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc


_CRC32C = [_crc32c_of_byte(byte) for byte in range(256)]


def _masked_crc(content: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in content:
        crc = _CRC32C[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
