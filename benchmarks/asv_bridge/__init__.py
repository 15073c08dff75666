"""Everything that calls asv: running the suite through it, and building its site."""
