"""The instruction set that kernels are compiled for, and the tile shapes that suit it."""

from typing import NamedTuple

from tokenmill.core.machine_code import CPU, FEATURES

LANES = 16  # logical lanes on every CPU, so that float sums run in one order
# A pass over a row ends in a slow sum across lanes. Kernels make each pass over this many floats'
# worth of rows before the next, so that those waits overlap while the rows stay in level 1.
GROUP_FLOATS = 3072

_enabled = {feature[1:] for feature in FEATURES.split(",") if feature.startswith("+")}

AVX512 = {"avx512f", "avx512bw"} <= _enabled
AVX2 = "avx2" in _enabled
VNNI = ("avx512vnni" if AVX512 else "avxvnni") in _enabled
BYTES_ARE_FASTER = VNNI  # without its dot step, bytes are widened to 16 bits

if AVX512:
    NAME = "avx512"
    NATIVE_LANES = 16
elif AVX2:
    NAME = "avx2"
    NATIVE_LANES = 8
else:
    NAME = "generic"
    NATIVE_LANES = 4
if VNNI:
    NAME += "-vnni"

# Zen 5 has two vector pipes that add but cannot multiply. See `tile.py`.
SPARE_ADDERS = AVX512 and VNNI and CPU == "znver5"
NARROW_IS_FASTER = SPARE_ADDERS


class Tile(NamedTuple):
    """The sums that a product keeps in registers: rows by 16-lane vectors."""

    rows: int
    vectors: int


# AVX-512 has 32 registers of 16 lanes, AVX2 16 of 8. A linear layer's tile depends on its number
# format: narrow codes, int8, take two registers for each sum. In attention, the score tile
# multiplies keys by queries, and the mix tile probabilities by values.
if AVX512:
    LINEAR_TILES = {
        "float32": Tile(6, 4),
        "int16": Tile(8, 2) if SPARE_ADDERS else Tile(6, 4),
        "uint8": Tile(6, 4),
        "int8": Tile(6, 2),
    }
    SCORE_TILE = Tile(16, 1)
    MIX_TILE = Tile(8, 2)
elif AVX2:
    LINEAR_TILES = {
        "float32": Tile(6, 1),
        "int16": Tile(6, 1),
        "uint8": Tile(6 if VNNI else 4, 1),
        "int8": Tile(2, 1),
    }
    SCORE_TILE = Tile(4, 1)
    MIX_TILE = Tile(4, 1)
else:
    _tile = Tile(4 if "neon" in _enabled else 2, 1)
    LINEAR_TILES = dict.fromkeys(("float32", "int16", "uint8", "int8"), _tile)
    SCORE_TILE = _tile
    MIX_TILE = _tile
