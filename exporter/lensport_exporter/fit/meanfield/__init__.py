"""The mean-field lens: the product of the sublayers' mean Jacobians, in place of the mean of their product.

It ignores how the layers vary together, so it is an approximation. In return, no backward pass goes through the model.
A sublayer is linear layers around a *core* that acts on each neuron or head alone, and only the core needs data:

    mean Jacobian = I + W_out @ mean(core's Jacobian) @ W_in

`fit` has the loop over the blocks, which `stream` runs one at a time. `tape` records a block's layers as it runs.
`sublayer` divides that record into sublayers and `branch`es, and `cores` and `attention` average each branch's core.
"""
