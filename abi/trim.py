"""Usage: trim.py RELEASED CURRENT. Prints CURRENT without the fields added at its structs' ends.

abidiff's own rule for such fields would also hide every other change to the same struct.
"""

import sys
from xml.etree import ElementTree

GROWING = "normkit_context", "normkit_forward_args", "normkit_backward_args"

released, current = map(ElementTree.parse, sys.argv[1:])
for name in GROWING:
    [old], [new] = (tree.findall(f".//class-decl[@name='{name}']") for tree in (released, current))
    # abidiff takes a new name as harmless, but a user's source would not compile.
    old_fields, new_fields = ([f.get("name") for f in s.iter("var-decl")] for s in (old, new))
    if new_fields[: len(old_fields)] != old_fields:
        sys.exit(f"{name} must start with {old_fields}, but has {new_fields}")
    if len(new) > len(old):
        del new[len(old) :]
        new.set("size-in-bits", old.attrib["size-in-bits"])
print(ElementTree.tostring(current.getroot(), "unicode"))
