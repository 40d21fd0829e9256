"""What is written once above all backends: checks, autograd, the graph ops and the passes."""
