"""The private names that pickles of earlier releases hold, and that have since gone.

In 0.1.0, a converted module of a class outside `torch.nn` was pickled as a call of
`_convert.new_combined`, with one of our classes and its own.
"""

import sys
import types

from torch import nn

from . import _convert


def new_combined(ours: object, original: type[nn.Module]) -> nn.Module:
    return _convert.new_converted(original)


vars(_convert)["new_combined"] = new_combined
other_libraries = types.ModuleType(f"{__package__}._other_libraries")
vars(other_libraries).update(dict.fromkeys(["Llama", "Gemma", "T5", "ConvNext", "ChannelsFirst"]))
sys.modules[other_libraries.__name__] = other_libraries
