"""A whole run in minutes on a CPU, on clips simple enough to score from their pixels."""
