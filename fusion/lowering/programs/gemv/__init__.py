"""The GEMV kernel, for matmuls with few rows. `kernel` has the program, and the other files its parts."""
