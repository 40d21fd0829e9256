"""What is written once above all backends: autograd, sinks, head padding and empty calls."""
