"""The cost model gives the duration of a step, from a card's published rates or from measured timings."""
