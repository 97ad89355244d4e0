"""The kernels' source. Only the compiler process imports it; the engine loads cached machine code."""
