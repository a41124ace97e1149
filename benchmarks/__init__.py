"""Speed, measured side by side with a rival in one run. `docs/performance.md` has the commands and the figures."""
