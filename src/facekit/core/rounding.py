# Added before rounding a share of a count down: in binary, (1 - 0.9) * 10 is just under 1.
AS_ON_PAPER = 1e-9
