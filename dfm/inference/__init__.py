"""Generation and export."""
