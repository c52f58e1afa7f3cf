"""Lexical analysis of Python source of any version, without parsing whole files."""
