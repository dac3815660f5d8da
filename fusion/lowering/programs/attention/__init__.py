"""The attention kernels: `forward`, which also decodes, `backward` and `query_gradient`. The other files are their parts."""
