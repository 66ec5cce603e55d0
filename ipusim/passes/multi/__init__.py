"""The passes that spread a graph over several IPUs, and recomputation."""
