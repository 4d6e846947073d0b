"""Native kernels. Cython checks shapes; the C files in `c/` do the arithmetic."""
