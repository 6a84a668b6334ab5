"""Tokenizing text files into Megatron's indexed datasets: a `.bin` of tokens and its `.idx`."""
