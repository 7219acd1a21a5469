"""Serves this package's norms under flash-attn's import names."""

from .._stand_in import Contents, Importer, is_stand_in, spec_of
from . import ops
from .ops import layer_norm, rms_norm, triton
from .ops.triton import layer_norm as triton_layer_norm

#: flash-attn's own import the extension `dropout_layer_norm`, which is built apart from the rest.
NEED_EXTENSION: Contents = {
    "flash_attn.ops.layer_norm": (layer_norm, layer_norm.__all__),
    "flash_attn.ops.rms_norm": (rms_norm, rms_norm.__all__),
}
CONTENTS: Contents = NEED_EXTENSION | {
    "flash_attn.ops": (ops, []),
    "flash_attn.ops.triton": (triton, []),
    "flash_attn.ops.triton.layer_norm": (triton_layer_norm, triton_layer_norm.__all__),
}


def install() -> bool:
    """Lets `from flash_attn.ops.rms_norm import ...` and its like find these norms.

    `import flash_attn` still fails, since programs take it as proof of flash attention. If it is
    really installed, this returns False, and serves only the modules that lack their extension.
    """
    importer = Importer("flash-attn", CONTENTS)
    if spec_of("flash_attn") is None:
        importer.install()
        importer.preload("flash_attn.ops")
        return is_stand_in("flash_attn.ops")
    if spec_of("dropout_layer_norm") is None:
        for name in NEED_EXTENSION:
            importer.preload(name)
    return False
