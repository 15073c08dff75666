"""What `./nox` runs: bench, gate, history, site and serve, and what they share."""
