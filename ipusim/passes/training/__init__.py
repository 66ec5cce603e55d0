"""From a forward graph to a training step: gradients, their collection, and the optimisers' ops."""
