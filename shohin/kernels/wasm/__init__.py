"""A network as WebAssembly runs it: the CPU back end's kernels, and the memory that it would lay out."""
