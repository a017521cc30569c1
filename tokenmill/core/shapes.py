"""The units that models pad their widths to, and the largest that kernels have room for."""

BLOCK, HEAD_UNIT = 64, 32  # an epilogue and a rotation work on one block
MAX_WIDTH = 65536  # the summed dimension; 65536 x 255 x 127 still fits an int32
MAX_HEAD = 512
