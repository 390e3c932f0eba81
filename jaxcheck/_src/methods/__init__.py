"""The p-value methods, each written for one dataset.

`interface` defines `Method`, `registry` maps names to methods, `options` holds the user's options,
`base` holds the `CheckContext` that a method receives, and `simulator` draws its replicates.
"""
