"""Finds norms by what they compute, and puts calls of ours in their place.

    candidates   reads a class's code, to tell whether tracing its `forward` can pay
    sandbox      runs a `forward` on stand-ins, and notes all that it reads
    trace        records its tensor operations as a graph
    graph        reads the nodes of such a graph, or of one from `torch.compile`
    match        finds the norms in a graph
    neighbours   extends a norm over the operations beside it
    copies       tells which operands it must copy for backward
    layouts      gives its result the original's strides
    rewrite      replaces each norm with one call
    programs     keeps the rewritten graphs, and picks one for each call of a module
    compiled     hands one to `torch.compile`

docs/convert.md says what is recognized.
"""
