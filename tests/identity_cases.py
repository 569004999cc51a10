"""Video files that change where neither their size, their ends nor their modification time show it."""

import os

_PADDING = 400_000


def padded(video):
    """Add an empty box, which players skip, to an MP4 file."""
    video.write_bytes(video.read_bytes() + _PADDING.to_bytes(4) + b"free" + bytes(_PADDING - 8))
    return video


def change_middle(video):
    before = video.stat()
    with video.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(b"repaired")
    os.utime(video, ns=(before.st_atime_ns, before.st_mtime_ns))
