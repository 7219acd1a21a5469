"""The norms of `flash_attn.ops`."""
