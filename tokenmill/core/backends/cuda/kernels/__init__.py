"""Triton kernels, each beside the function that launches it.

- No kernel writes to an array that it reads, and no sum is split between programs. So there are no
  races, and a row's bits depend on that row alone.
- Widths are passed as counts of blocks. The compiler then knows that rows are aligned, and one
  compiled kernel serves every model.
- Row numbers become int64 before they are multiplied, since an array may pass 2**31 elements.
"""
