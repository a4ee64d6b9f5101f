"""The mean-field lens: the product of the sublayers' mean Jacobians, in place of the mean of their product.

It ignores how the layers vary together, so it is an approximation. In return, no backward pass goes through the whole
model. A sublayer is linear layers around a *core* that acts on each neuron or head alone. Only the core's Jacobian
depends on the data, so the large weights are multiplied once for all the prompts:

    mean Jacobian = I + W_out @ mean(core's Jacobian) @ W_in

`fit.py` has the loop over the blocks, which `stream.py` runs one at a time. `tape.py` records a block's layers as it
runs. `sublayer.py` divides that record into sublayers and their branches, and `cores.py` and `attention.py` average
each branch's core.
"""
