"""CPU kernels. They know arrays and number formats, and nothing of models.

From the bottom up:

    target, compiler          the instruction set; the decorator that compiles and caches
    codegen                   helpers for writing LLVM code
    vector, memory, formats   vectors as numba values; pointers; the number formats
    dot, tile, offsets        the dot step; the register tile; what its sums start at
    elementary, hadamard      exponentials and activations; the Hadamard transform

The other modules hold the kernels that the back end calls.
"""
