"""The names of all instruction sets, of which a server takes only those that its host has."""

FLOAT_ISAS = ("baseline", "avx2", "avx512", "neon")
INTEGER_ISAS = ("portable", "avx2", "avx_vnni", "avx512_vnni", "amx", "dotprod")
