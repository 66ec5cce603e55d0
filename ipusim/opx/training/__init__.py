"""The Opxs of gradients, losses and optimisers. Importing the package registers them."""

from ipusim.opx.training import gradients, scaled_var_update, state_location, updates  # noqa: F401
