"""Safety properties in VNN-LIB, the format of the verifiers' competition VNN-COMP."""
