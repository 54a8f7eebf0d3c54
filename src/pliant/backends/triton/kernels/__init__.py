"""What runs on the device.

A program owns one *outer* tile, of queries or of keys, and sweeps over the *inner* tiles that the mask leaves it.
`spec` is a `step.Spec`, known at compile time.
"""
