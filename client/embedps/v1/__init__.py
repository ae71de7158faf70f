"""Generated from protos/embedps/v1 by `make protos`."""
