"""In-placing: the variants that ops offer, their priorities, and the pass that takes them."""
