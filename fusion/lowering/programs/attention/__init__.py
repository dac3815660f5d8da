"""The attention kernels: `forward`, which also decodes, `backward` and `query_gradient`. The rest are their parts."""
