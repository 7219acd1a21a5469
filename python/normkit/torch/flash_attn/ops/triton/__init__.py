"""The norms of `flash_attn.ops.triton`. They need no Triton."""
