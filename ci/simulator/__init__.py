"""A stand-in for an AMD GPU, which executes its machine code. See docs/simulator.md."""
