"""GELU(x) is relu(x) - |x| * tail(|x|), with tail(x) the normal distribution's mass beyond x."""

# The coefficients of a minimax polynomial for log2 of that tail. GELU's absolute error: 5e-7.
LOG2_TAIL = (-1.0, -1.15100054, -0.459595844, -0.052146632, 0.00719871847, -0.000488102137)
