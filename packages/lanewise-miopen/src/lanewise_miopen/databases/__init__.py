"""MIOpen's file formats, and the rules for merging them."""
