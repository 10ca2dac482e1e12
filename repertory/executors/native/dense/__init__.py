"""Matrix products, convolutions and pools. Importing this package registers their rules.

Products and convolutions are all one thing, a contraction: multiply two strided views, and sum
over their last axes. `forms` picks the axis to vectorise and packs an operand, `tiling` sizes the
register tile, `cells` cuts the work up for caches and threads, and `kernel` writes the loops.
`winograd` uses that kernel for a convolution with fewer products.
"""

from repertory.executors.native.dense import convolutions, pools, products, transposed

__all__ = ["convolutions", "pools", "products", "transposed"]
