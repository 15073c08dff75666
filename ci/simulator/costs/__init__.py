"""What calls of the public functions cost on the simulator. The benchmarks read these."""
