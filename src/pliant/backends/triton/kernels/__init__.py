"""What runs on the device.

A program owns one *outer* tile, of queries or of keys, and sweeps over the *inner* tiles that the mask leaves it.
Under an index mask, the inner tiles are gathered from a list.
`static` is a `search.Constants`, known at compile time.
"""
