"""What a buffer may be used for."""


class Usage:
    """WebGPU's flags, which are the same in every implementation."""

    MAP_READ = 1
    MAP_WRITE = 2
    COPY_SRC = 4
    COPY_DST = 8
    INDEX = 16
    VERTEX = 32
    UNIFORM = 64
    STORAGE = 128
    INDIRECT = 256
    QUERY_RESOLVE = 512


STORAGE_USAGE = Usage.STORAGE | Usage.COPY_SRC | Usage.COPY_DST | Usage.INDIRECT
