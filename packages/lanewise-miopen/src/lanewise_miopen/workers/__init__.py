"""A job's private folders, from seeding them to merging them back."""
