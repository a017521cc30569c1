"""The units that models pad their widths to, and the largest that kernels have room for."""

BLOCK = 64  # an epilogue and a Hadamard transform work on one block
HEAD_UNIT = 32
MAX_WIDTH = 65536  # the summed dimension; 65536 x 255 x 127 still fits an int32
MAX_HEAD = 512
