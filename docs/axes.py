"""Draws the picture of choosing.md: python docs/axes.py > docs/axes.svg"""

CELL, CELLS = 18, 6
SIDE = CELL * CELLS
DEPTH_X, DEPTH_Y = 0.55, -0.45  # where a step into the page goes
PANEL = 215

#: How many samples, channels and positions one statistic covers.
NORMS = {
    "LayerNorm, RMSNorm": (1, CELLS, 1),
    "GroupNorm": (1, CELLS // 2, CELLS),
    "InstanceNorm": (1, 1, CELLS),
    "BatchNorm": (CELLS, 1, CELLS),
}


def face(across: str, down: str, colours: tuple[str, str], covered: tuple[int, int]) -> str:
    """A side of the cube, from the corner that all three share, along two directions."""
    width, height = (CELL * cells for cells in covered)
    grid = "".join(f"M{at} 0V{SIDE}M0 {at}H{SIDE}" for at in range(0, SIDE + 1, CELL))
    return (
        f'<g transform="matrix({across} {down} 0 0)">'
        f'<rect width="{SIDE}" height="{SIDE}" fill="{colours[0]}"/>'
        f'<rect width="{width}" height="{height}" fill="{colours[1]}"/>'
        f'<path d="{grid}" stroke="#556" stroke-width=".6"/></g>'
    )


def panel(place: int, name: str, samples: int, channels: int, positions: int) -> str:
    left, down, back = "-1 0", "0 1", f"{DEPTH_X} {DEPTH_Y}"
    parts = [
        f'<g transform="translate({place * PANEL + SIDE + 34} 92)">',
        face(left, down, ("#f2f3f5", "#3b82d6"), (channels, positions)),
        face(left, back, ("#fbfbfc", "#6aa5e8"), (channels, samples)),
        face(back, down, ("#dfe2e6", "#2863ab"), (samples, positions)),
        f'<text x="-24" y="-64" font-size="15" font-weight="bold">{name}</text>',
        f'<text x="{-SIDE // 2}" y="{SIDE + 17}">channels</text>',
        f'<text transform="translate({-SIDE - 8} {SIDE // 2}) rotate(-90)">positions</text>',
        f'<text transform="translate(40 {SIDE - 11}) rotate(-39)">samples</text>',
        "</g>",
    ]
    return "\n".join(parts)


print(
    f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {PANEL * len(NORMS)} 230" '
    'font-family="sans-serif" font-size="13" text-anchor="middle" fill="#222">',
    "<title>The values that share one statistic, in each norm</title>",
    '<rect width="100%" height="100%" fill="white"/>',
    *(panel(place, name, *extents) for place, (name, extents) in enumerate(NORMS.items())),
    "</svg>",
    sep="\n",
)
