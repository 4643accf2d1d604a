"""Lets a language model rewrite a tuned kernel, under a judge. See docs/guide/refinement.md.

prompt -> chat -> answer -> screened -> audited -> examined in a child process -> verdict -> kept
"""
