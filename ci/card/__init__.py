"""``./card``: everything that needs a GPU, in ten minutes and with no package index."""
