// Included by apply.h: gives a loop that takes a column walk in pairs its factors in that order.

// Those that a specialized loop reads.
INLINE unsigned factors_read(unsigned form) {
    unsigned set = is_folded(form) ? 1 << CENTRE : NORMALIZER | (BACKWARD ? 1 << RSTD : 0);
    set |= BACKWARD ? 1 << LEVEL | 1 << SLOPE : 0;
    if (!(form & BY_POSITION))
        set |= 1 << WEIGHT | (!BACKWARD || activates(form) ? 1 << BIAS : 0);
    return set;
}

static NOINLINE void apply_in_pairs(piece_loop *loop, const struct tile *given,
                                    const struct piece *piece) {
    _Alignas(CACHE_LINE) real copies[BIAS + 1][WIDEST_SUM];
    struct tile tile = *given;
    for (unsigned set = factors_read(tile.formula->form); set; set &= set - 1)
        copy_to_pairs(copies[lowest_bit(set)], factor(tile.factors, lowest_bit(set)), tile.columns);
    tile.factors = (struct factors){(char *)copies, sizeof copies[0], false};
    loop(&tile, piece);
}
