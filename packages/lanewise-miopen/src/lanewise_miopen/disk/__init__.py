"""Folders, locks and file operations that a kill cannot leave half done."""
