"""The compiler's passes, a file each. `spmd_compiler.pipeline` runs them in order. Not public."""
