"""Language models: a prefill and a decode program, which share weights and a cache."""
