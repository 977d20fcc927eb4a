"""What tests and benchmarks share: real servers, reference implementations and fault injection."""
