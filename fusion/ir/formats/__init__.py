"""Number formats and block quantisation that no `DataType` covers, written with ordinary primitives."""
